"""Keeps the weights of vLLM servers equal to a trainer's. Needs no vLLM where it runs."""

from crosscard.integrations.vllm.server import VLLMControl
from crosscard.serving.client import ServerSync


class VLLMSync(ServerSync[VLLMControl]):
    """Syncs weights to one or more vLLM servers, none of which generates from a part of a version.

    `url`, `address` and `transport` default to CROSSCARD_SERVER_URL, CROSSCARD_ADDRESS and CROSSCARD_TRANSPORT, and
    `api_key` to VLLM_API_KEY.
    `pause` says what becomes of running requests: they finish (`wait`), end (`abort`), or go on under the new weights
    (`keep`, which computes their caches again, and `continue`, which does not). With None, the caller pauses the
    servers, clears their caches and resumes them. With `min_servers`, a sync goes on without those that fail.

    Tensors that match the shell patterns in `exclude` stay behind, and `rename` maps the others' names to the server's.
    `check` says what to do when a server computes other log-probabilities than the Module that was sent: `warn`,
    `raise`, or with None, not to look.
    """

    def _control(self, url: str, timeout: float) -> VLLMControl:
        return VLLMControl(url, timeout, self._api_key)
