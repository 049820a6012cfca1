"""Keeps the weights of SGLang servers equal to a trainer's. Needs no SGLang where it runs."""

from crosscard.errors import UsageError
from crosscard.integrations.peft.lora import LoraConverter
from crosscard.integrations.sglang.server import KEY_VARIABLE, SGLangServer
from crosscard.trainer.sync import Sync


class SGLangSync(Sync[SGLangServer]):
    """Syncs weights to one or more SGLang servers, none of which generates from a part of a version.

    The arguments are those of `VLLMSync`. `api_key` is the server's admin key, and defaults to SGLANG_ADMIN_API_KEY.
    `pause="continue"` acts as `keep`. A PEFT model's adapter is merged into its base, so `lora="adapter"` is refused.
    """

    _key_variable = KEY_VARIABLE
    _converter_kind = LoraConverter

    def _server(self, url: str, timeout: float, api_key: str | None) -> SGLangServer:
        if self.converter.lora == "adapter":
            raise UsageError(
                "lora is 'adapter', and crosscard sends SGLang merged weights only. Give 'merge' or 'auto'."
            )
        return SGLangServer(url, timeout, api_key)
