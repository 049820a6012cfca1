"""Keeps the weights of vLLM servers equal to a trainer's. Needs no vLLM where it runs."""

from crosscard.integrations.peft.sync import LoraSync
from crosscard.integrations.vllm.server import VLLMControl
from crosscard.policy.adapter import AdapterRoom


class VLLMSync(LoraSync[VLLMControl]):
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
    `auto` takes the first where the servers and the model allow it. Name `model_name` in each request.
    """

    _base_name: str | None = None

    @property
    def model_name(self) -> str:
        """The `model` to name in a request, to generate from what was sent.

        Before any sync it is the adapter's, where the servers may be sent one. That name serves whatever is sent later.
        """
        self._inspect_new_servers()
        servers = list(self._replicas.present.values())
        rooms = [room for room in map(self._room, servers) if room]
        undecided = self._spent is None and self._handle is None and self._lora != "merge"
        if len(rooms) == len(servers) and (self._policy.adapter or undecided):
            return rooms[0].name
        self._base_name = self._base_name or servers[0].base_name()
        return self._base_name

    def _room(self, server: VLLMControl) -> AdapterRoom | None:
        return server.status.adapter

    def _control(self, url: str, timeout: float) -> VLLMControl:
        return VLLMControl(url, timeout, self._api_key)
