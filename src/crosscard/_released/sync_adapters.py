"""Released calls of `crosscard.sync` that have changed in more than a name."""

import inspect
from collections.abc import Iterator, Sequence
from functools import wraps
from pkgutil import resolve_name
from typing import Any

import torch

from crosscard._released import with_keywords
from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.flat import as_tensor
from crosscard.sync.transport.collective import CollectiveTransport
from crosscard.sync.transport.group import Group
from crosscard.sync.transport.shm import ShmTransport


def restore_job() -> None:
    """A job had a tensor, `snapshot`, where it has a baseline."""
    job = resolve_name("crosscard.sync.codec.interface:Job")
    new, replace = job.__new__, job._replace

    @wraps(new)
    def from_tensor(cls: type, baseline: Any = None, *rest: Any, **options: Any) -> Any:
        return new(cls, Snapshot(baseline) if isinstance(baseline, torch.Tensor) else baseline, *rest, **options)

    def replace_tensor(self: Any, **changes: Any) -> Any:
        return job(*replace(self, **changes))

    job.__new__ = staticmethod(with_keywords(from_tensor, {"snapshot": "baseline"}))
    job._replace = with_keywords(replace_tensor, {"snapshot": "baseline"})
    job.snapshot = property(lambda self: self.baseline and as_tensor(self.baseline._data))


def restore_peer() -> None:
    """A peer had a `group`, or None for shm, where it has a transport. `sums` came right after `ready`."""
    peer = resolve_name("crosscard.sync.sender.peer:Peer")
    init, today = peer.__init__, inspect.signature(peer.__init__)
    parameters = dict(today.parameters)
    sums, ordered = parameters.pop("sums"), list(parameters.values())
    ordered.insert(list(parameters).index("ready") + 1, sums)
    released = today.replace(parameters=ordered)

    def from_group(*args: Any, **kwargs: Any) -> None:
        fields = released.bind(*args, **kwargs).arguments
        if (group := fields["transport"]) is None:
            fields["transport"] = ShmTransport(fields["channel"])
        elif isinstance(group, Group):
            transport = fields["transport"] = CollectiveTransport.__new__(CollectiveTransport)
            vars(transport).update(_group=group, _device=group._device, on_card=group.on_card)
        init(**fields)

    vars(from_group)["__signature__"] = released
    peer.__init__ = with_keywords(from_group, {"group": "transport"})
    peer.group = property(lambda self: getattr(self.transport, "_group", None))


def restore_publish() -> None:
    """`publish` was both halves of a version."""

    def publish(self: Any, version: int, source: Any, entries: Iterator[Any], peers: Sequence[Any]) -> Any:
        return self.verify(version, self.capture(source, entries, peers, None, version > 1))

    resolve_name("crosscard.sync.sender.publisher:Publisher").publish = publish
