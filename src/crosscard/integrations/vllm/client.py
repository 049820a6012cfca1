"""Keeps the weights of vLLM servers equal to a trainer's. Needs no vLLM where it runs."""

from crosscard.integrations.peft.lora import LoraConverter
from crosscard.integrations.vllm.server import VLLMServer
from crosscard.trainer.sync import Sync


class VLLMSync(Sync[VLLMServer]):
    """Syncs weights to one or more vLLM servers, none of which generates from a part of a version.

    `url`, `address` and `transport` default to CROSSCARD_SERVER_URL, CROSSCARD_ADDRESS and CROSSCARD_TRANSPORT, and
    `api_key` to VLLM_API_KEY.
    `pause` says what becomes of running requests: they finish (`wait`), end (`abort`), or go on under the new weights
    (`keep`, which computes their caches again, and `continue`, which does not). With None, the caller pauses the
    servers, clears their caches and resumes them. With `min_servers`, a sync goes on without those that fail.

    Tensors that match the shell patterns in `exclude` stay behind, and `rename` maps the others' names to the server's.
    `check` says what to do when a server computes other log-probabilities than the Module that was sent: `raise`,
    which also stops the server until a sync succeeds, `warn`, or with None, not to look.

    Of a PEFT model, `lora` sends the `adapter` alone, to servers with --enable-lora, or a `merge` of it into the base.
    `auto` takes the first where the servers and the model allow it.
    """

    _converter_kind = LoraConverter

    def _server(self, url: str, timeout: float, api_key: str | None) -> VLLMServer:
        return VLLMServer(url, timeout, api_key)
