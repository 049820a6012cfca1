"""The trainer's client of engines in Ray actors."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import msgspec
import ray
import torch

from crosscard.errors import DeadlineError, PeerLostError, UsageError
from crosscard.integrations.ray import Rendezvous
from crosscard.integrations.vllm.actors.options import Options
from crosscard.integrations.vllm.control import Status
from crosscard.integrations.vllm.server import VLLMControl
from crosscard.policy.served import ServedModel
from crosscard.protocol import Connect, Cue, Decoded, PauseMode, fallback_of
from crosscard.sync.messages import Resumed
from crosscard.text import printable
from crosscard.trainer.client import ServerSync


class ActorControl(VLLMControl):
    """The `ServerControl` of an actor that is an `EngineHost`. It sends no HTTP request."""

    def __init__(self, name: str, actor: Any, rendezvous: Rendezvous, timeout: float) -> None:
        super().__init__(name, timeout)
        self._actor, self._rendezvous = actor, rendezvous

    def ask(self, method: str, *args: object, timeout: float | None = None) -> Any:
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

    def wait_until_healthy(self, seconds: float) -> None:
        self.ask("crosscard_is_paused", timeout=seconds)  # Ray holds a call until the actor has started

    def inspect(self, pause: PauseMode | None = None) -> None:
        if (config := self.ask("crosscard_config")) is None:
            raise UsageError(
                f"The workers of {self.url} lack crosscard's extension, as their worker_extension_cls was replaced. "
                "Leave that unset, or have your class inherit from the one that crosscard sets."
            )
        statuses = self._call("crosscard_status")
        self.status = statuses[0]
        if refusal := next((status.refusal for status in statuses if status.refusal), None):
            raise UsageError(printable(f"{self.url}: {refusal}"))
        self._read_config(config, len(statuses))
        if pause and not self._engine_commits:
            raise UsageError(
                f"crosscard cannot pause {self.url}, which has vLLM {self.status.vllm_version}. That needs the patch "
                "'commit', and no data parallelism within an engine. Use a vLLM that crosscard supports."
            )

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        self.ask("crosscard_rpc", "_crosscard_allow", self._rendezvous.address, self._rendezvous.token)
        return super().prepare(request, timeout)

    def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        return list(self.ask("crosscard_score", list(tokens)))

    def decode(self, prompt: Sequence[int], count: int, adapter: str | None, seed: int) -> Decoded:
        return Decoded(*self.ask("crosscard_decode", list(prompt), count, seed))

    def halt(self, why: str) -> None:
        self._call("crosscard_condemn", why)
        self.ask("crosscard_abort")

    def is_paused(self) -> bool:
        return bool(self.ask("crosscard_is_paused"))

    def probe(self) -> None:
        self.wait_until_healthy(self._timeout)

    def commit(self, pause: PauseMode | None, cue: Cue, timeout: float) -> Resumed | None:
        if pause is None:
            return super().commit(pause, cue, timeout)
        if not cue.wait():
            return None
        statuses = self._call("crosscard_commit", pause, timeout=timeout)
        return Resumed(statuses[0].pause_seconds, statuses[0].drain_seconds, fallback_of(statuses))

    def _call(self, method: str, *args: str, timeout: float | None = None) -> list[Status]:
        return self._statuses({"results": self.ask("crosscard_rpc", method, *args, timeout=timeout)})


class ActorSync(ServerSync[ActorControl]):
    """Syncs to `actors`, from the trainer's own actor. It opens a port to the network only in a cluster of nodes."""

    def __init__(self, actors: Sequence[Any], pause: PauseMode | None, options: Options) -> None:
        self.actors = list(actors)
        self._rendezvous = at = Rendezvous.here(network=sum(node["Alive"] for node in ray.nodes()) > 1)
        names = [f"engine-{number}" for number in range(len(actors))]
        given = msgspec.structs.asdict(options)
        super().__init__(names, address=at.address, token=at.token, pause=pause, **given)

    def describe(self, config: Any, model: torch.nn.Module | None = None) -> None:
        """Give the config behind the next `send`, and the model if this rank can run it alone."""
        self._policy.config, self._policy.model = config, model

    def ask_each(self, method: str, *args: object) -> None:
        """Call a method of every actor."""
        for server in self._servers:
            server.ask(method, *args)

    def _control(self, url: str, timeout: float) -> ActorControl:
        number = len(self._servers)
        return ActorControl(f"engine {number}", self.actors[number], self._rendezvous, timeout)
