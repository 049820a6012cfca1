"""The servers of a sync: which take part, and which are absent for now."""

from collections.abc import Collection, Hashable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Generic, TypeVar

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, UsageError
from crosscard.protocol import MAX_TIMEOUT, PauseMode, ServerControl
from crosscard.trainer.calls import in_background

Control = TypeVar("Control", bound=ServerControl)

_PROBE_SECONDS = 2.0
"""What a sync waits to hear from an absent server. One that stays silent is listened to in the background."""
_THAW_SECONDS = 0.01


class Replicas(Generic[Control]):
    """Each server is one replica, named by its place in `servers`. A sync needs `minimum` of them, or else all."""

    def __init__(self, minimum: int | None, pause: PauseMode | None, timeout: float) -> None:
        if minimum is not None and (isinstance(minimum, bool) or not isinstance(minimum, int) or minimum < 1):
            raise UsageError(f"min_servers is {minimum!r}. Give a whole number from 1 up, or None for all.")
        self.minimum, self._pause, self._timeout = minimum, pause, timeout
        self.servers: list[Control] = []
        self.absent: dict[Hashable, CrosscardError] = {}
        self._probes: dict[Hashable, Future[None]] = {}

    @property
    def all(self) -> dict[Hashable, Control]:
        return {str(number): server for number, server in enumerate(self.servers)}

    @property
    def present(self) -> dict[Hashable, Control]:
        return {replica: server for replica, server in self.all.items() if replica not in self.absent}

    @property
    def spare(self) -> int:
        """How many more may be left out."""
        return len(self.servers) - len(self.absent) - (self.minimum or len(self.servers))

    def add(self, server: Control) -> None:
        if any(server.url == other.url for other in self.servers):
            raise UsageError(f"The server {server.url} is named twice. Name each server once.")
        self.servers.append(server)

    def unconnected(self, workers: Mapping[Hashable, int]) -> list[Hashable]:
        """The replicas that lack a worker, given how many of each are connected."""
        return [replica for replica, server in self.all.items() if workers.get(replica, 0) < max(server.workers, 1)]

    def bring_in(self, replicas: Collection[Hashable], seconds: float) -> None:
        """Inspect those of `replicas` that answer. Wait up to `seconds` for the others if there would be too few."""
        if self.minimum is not None:
            if self.minimum > len(self.servers):
                raise UsageError(f"min_servers is {self.minimum}, but {len(self.servers)} server(s) are named.")
            self.probe(replicas)
            if self.spare >= 0:
                replicas = [replica for replica in replicas if replica not in self.absent]
        inspections = {
            replica: in_background(partial(self._inspect, self.all[replica], seconds)) for replica in replicas
        }
        lost = None
        for replica, inspection in inspections.items():
            try:
                inspection.result(MAX_TIMEOUT)  # each request has a deadline of its own
                self.absent.pop(replica, None)
            except (PeerLostError, DeadlineError) as error:
                if self.minimum is None:
                    raise
                self.absent[replica] = lost = error
        if lost and self.spare < 0:
            raise type(lost)(f"Only {len(self.present)} of min_servers={self.minimum} answer. {lost}")

    def probe(self, replicas: Collection[Hashable]) -> None:
        """Note which of `replicas` answer just now."""
        silent = [self._probes[replica] for replica in replicas if replica in self._probes]
        wait(silent, _THAW_SECONDS)
        asked = {
            replica: in_background(self.all[replica].probe)
            for replica in replicas
            if replica not in self._probes or self._probes[replica].done()
        }
        self._probes |= asked
        wait(asked.values(), min(_PROBE_SECONDS, self._timeout))
        for replica in replicas:
            if not self._probes[replica].done():
                silence = DeadlineError(f"The server at {self.all[replica].url} does not answer. See its log.")
                self.absent.setdefault(replica, silence)
            elif isinstance(error := self._probes.pop(replica).exception(), PeerLostError | DeadlineError):
                self.absent[replica] = error
            else:
                self.absent.pop(replica, None)

    def _inspect(self, server: Control, seconds: float) -> None:
        server.wait_until_healthy(seconds)
        server.inspect(self._pause)
