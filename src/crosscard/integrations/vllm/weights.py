"""One version's weights, as the trainer's side sees them before any server is paused."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, islice

import torch

from crosscard.errors import UsageError
from crosscard.sync.manifest import MAX_TENSORS, TensorSpec, parse_manifest
from crosscard.sync.sender import Manifest
from crosscard.sync.sharded import is_sharded, whole
from crosscard.sync.source import Weights, device_of, manifest_of, tensors_of


class Outgoing:
    def __init__(self, weights: Weights, manifest: Manifest | None) -> None:
        self._held: Mapping[str, torch.Tensor] | None = None
        if isinstance(weights, torch.nn.Module | Mapping):
            self._held = tensors_of(weights)
            stream = iter(self._held.items())
            seen: list[object] = list(self._held.values())
        else:
            stream = iter(weights)
            head = list(islice(stream, 1))
            stream, seen = chain(head, stream), [part for pair in head for part in pair]
        self.device = device_of(each for each in seen if isinstance(each, torch.Tensor))
        self.sharded = any(map(is_sharded, seen))
        self.broken = False
        """A sharded stream has raised, so the other ranks are not waiting to hear the outcome."""
        if self.sharded:  # gathered here, so that the sender leaves it to us to tell the other ranks the outcome
            stream = self._gathered(stream)
        self.weights: Weights = stream if self._held is None or self.sharded else self._held
        self.manifest = list(manifest) if isinstance(manifest, Iterator) else manifest

    def describe(self) -> list[TensorSpec]:
        if self._held is not None:
            return manifest_of(self._held)
        if self.manifest is None:
            raise UsageError(
                "An iterable of weights needs a manifest of (name, dtype, shape), from which the server works out "
                "where they go. Pass one, or pass a Module or a mapping."
            )
        return parse_manifest(self.manifest)

    def drain(self) -> None:
        """Run a stream to its end, as other ranks wait in its collectives."""
        if isinstance(self.weights, Iterator):
            deque(islice(self.weights, MAX_TENSORS), maxlen=0)  # the limit ends an endless one

    def _gathered(self, stream: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        try:
            for name, tensor in stream:
                yield name, whole(tensor) if is_sharded(tensor) else tensor
        except Exception:
            self.broken = True
            raise
