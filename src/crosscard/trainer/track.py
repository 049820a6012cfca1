"""One line of versions, the base's or an adapter's: its manifest, its sender and its baseline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.link.listener import Listener
from crosscard.policy.served import ServedModel
from crosscard.protocol import Prepare
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.messages import Hello
from crosscard.sync.sender import Sender
from crosscard.sync.sender.peers import Peers
from crosscard.sync.sender.source import Source
from crosscard.sync.weights import Survey
from crosscard.trainer import ties
from crosscard.trainer.member import Member
from crosscard.trainer.names import renamed

Vet = Callable[[Mapping[Member[Any], ServedModel]], None]
"""Refuses a server whose model is not the trainer's."""


class _Sender(Sender):
    """It takes its receivers from a listener that outlives it."""

    def __init__(self, listener: Listener, admits: Callable[[Hello], bool], **options: Any) -> None:
        self._shared = listener, admits
        super().__init__(listener.address.text, token=listener.address.token, **options)

    def _listen(self) -> Peers:
        return Peers(self._shared[0], self._transport, self._waiter, self._shared[1])


class Track:
    """`options` are the `Sender`'s."""

    def __init__(self, adapter: bool, listener: Listener, admits: Callable[[Hello], bool], **options: Any) -> None:
        self.adapter, self.listener = adapter, listener
        # Nearly every value of an adapter changes at every step.
        self.sender: Sender = _Sender(listener, admits, **options | ({"delta": False} if adapter else {}))
        self.given: Sequence[TensorSpec] = ()
        """The trainer's manifest."""
        self.manifest: list[TensorSpec] = []
        """The same, without what the servers spare."""
        self.buffers: frozenset[str] = frozenset()
        self.device = torch.device("cpu")
        self._spare: frozenset[str] = frozenset()
        self._apart: ties.Ties = ()
        self._survey: Survey | None = None
        self._derived: tuple[object, Any] = (None, {})

    def connect(
        self,
        members: Sequence[Member[Any]],
        given: Sequence[TensorSpec],
        device: torch.device,
        wait: float,
        vet: Vet,
        resending: bool,
    ) -> None:
        """Have the workers of `members` connected, and each check a manifest that it has not seen."""
        connected, known = self.sender.replicas, given is self.given or given == self.given
        workers = {member.replica: member.server.status.workers for member in members}
        if known and connected == workers and not self.sender.offer_is_due(resending):
            return
        for replica, count in connected.items():
            if count != workers.get(str(replica)):
                self.sender.disconnect(replica)
        self.sender.receivers, self.device = sum(workers.values()), device
        # The servers that are connected keep their deltas only if the manifest stays as it is.
        offered, self.given = self.manifest if known else list(given), ()
        served = self._prepare(members, offered, wait, resending)
        vet(served)
        spare = frozenset.intersection(*(frozenset(each.spare) for each in served.values()))
        self._spare = spare | self._spare if known else spare
        self.manifest = renamed(given, lambda name: None if name in self._spare else name)
        self.buffers = frozenset(name for each in served.values() for name in each.buffers)
        self._apart = ties.undeclared(sorted({pair for each in served.values() for pair in each.ties}), self.manifest)
        self._derived = (None, {})
        if self.manifest != offered:
            self._prepare(members, self.manifest, wait, resending)
        self.given = given

    def narrow(self, source: Source) -> Source:
        """The version without what the servers spare. It is refused if it differs where they tie."""
        spare = self._spare
        if source.derived is not None and not source.sharded:
            ties.compare_held(source.derived, self._apart)
            if spare and source.derived is not self._derived[0]:
                self._derived = source.derived, source.derived.renamed(lambda name: None if name in spare else name)
            return self._surveyed(self._derived[1]) if spare else source
        if held := source.resident:
            ties.compare_held(held, self._apart)
            return self._surveyed({spec.name: held[spec.name] for spec in self.manifest}) if spare else source
        if spare or self._apart:
            wanted = filter(lambda item: item[0] not in spare, source._stream())
            source = Source(ties.compare_passing(wanted, self._apart))
            source.inspect(None, look_ahead=False)
        return source

    def _surveyed(self, weights: Mapping[str, torch.Tensor]) -> Source:
        source = Source(weights)
        source.inspect(self._survey, look_ahead=False)
        self._survey = source.survey
        return source

    def _prepare(
        self, members: Sequence[Member[Any]], manifest: list[TensorSpec], wait: float, resending: bool
    ) -> dict[Member[Any], ServedModel]:
        if not members:
            raise UsageError("No server is connected. Sync again.")
        for member in members:
            member.begin(Prepare(member.replica, wait, self.adapter))
        with self.sender.watching(lambda: [member.poll() for member in members]):
            self.sender.prepare(manifest, self.device, resending=resending)
        return {member: member.finish("describe its model").model or ServedModel() for member in members}
