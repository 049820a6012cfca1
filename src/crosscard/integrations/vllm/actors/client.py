"""The trainer's client of engines in Ray actors."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import msgspec
import ray

from crosscard.errors import DeadlineError, PeerLostError
from crosscard.integrations.ray import Rendezvous
from crosscard.integrations.vllm.actors.options import Options
from crosscard.protocol import Call, Inspect, PauseMode
from crosscard.text import printable
from crosscard.trainer.server import Server
from crosscard.trainer.sync import Sync


class ActorServer(Server):
    """An actor that is an `EngineHost`."""

    def __init__(self, name: str, actor: Any, rendezvous: Rendezvous, timeout: float) -> None:
        super().__init__(name, timeout)
        self._actor, self._rendezvous = actor, rendezvous

    def call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        """Call a method of the actor."""
        timeout = timeout or self._timeout
        try:
            return getattr(self._actor, method).remote(*args).future().result(timeout)
        except ray.exceptions.RayError as error:
            cause = printable(str(getattr(error, "cause", None) or error)[:300])
            raise PeerLostError(f"The actor of {self.url} failed in {method} ({cause}). See its log.") from None
        except concurrent.futures.TimeoutError:
            raise DeadlineError(
                f"The actor of {self.url} did not answer {method} within {timeout:g} s. See its log."
            ) from None

    def wait_until_up(self, seconds: float) -> None:
        self.status = self.ask(Inspect(), seconds).status  # Ray holds a call until the actor has started

    def _request(self, call: Call, timeout: float) -> Any:
        at = self._rendezvous
        return self.call("crosscard_answer", msgspec.to_builtins(call), at.address, at.token, timeout=timeout)


class ActorSync(Sync[ActorServer]):
    """Syncs to `actors`, from the trainer's own actor. It opens a port to the network only in a cluster of nodes."""

    def __init__(self, actors: Sequence[Any], pause: PauseMode | None, options: Options) -> None:
        self.actors = list(actors)
        self._rendezvous = at = Rendezvous.here(network=sum(node["Alive"] for node in ray.nodes()) > 1)
        names = [f"engine-{number}" for number in range(len(actors))]
        super().__init__(names, address=at.address, token=at.token, pause=pause, **msgspec.structs.asdict(options))

    def call_each(self, method: str, *args: object) -> None:
        """Call a method of every actor."""
        for server in self.servers:
            server.call(method, *args)

    def _server(self, url: str, timeout: float, api_key: str | None) -> ActorServer:
        number = len(self.servers)
        return ActorServer(f"engine {number}", self.actors[number], self._rendezvous, timeout)
