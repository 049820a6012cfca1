"""Keeps the weights of SGLang servers equal to a trainer's. Needs no SGLang where it runs."""

from crosscard.errors import UsageError
from crosscard.integrations.peft.sync import LoraSync
from crosscard.integrations.sglang.server import KEY_VARIABLE, SGLangControl


class SGLangSync(LoraSync[SGLangControl]):
    """Syncs weights to one or more SGLang servers, none of which generates from a part of a version.

    The arguments are those of `VLLMSync`. `api_key` is the server's admin key, and defaults to SGLANG_ADMIN_API_KEY.
    `pause="continue"` acts as `keep`. A PEFT model's adapter is merged into its base, so `lora="adapter"` is refused.
    """

    _key_variable = KEY_VARIABLE

    @property
    def model_name(self) -> str:
        """The `model` to name in a request, to generate from what was sent."""
        self._inspect_new_servers()
        return next(iter(self._replicas.present.values())).model_name

    def _control(self, url: str, timeout: float) -> SGLangControl:
        if self._lora == "adapter":
            raise UsageError(
                "lora is 'adapter', and crosscard sends SGLang merged weights only. Give 'merge' or 'auto'."
            )
        return SGLangControl(url, timeout, self._api_key)
