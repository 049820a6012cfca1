"""The names under which a trainer's tensors travel."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.sync.format.manifest import MAX_TENSORS, TensorSpec, parse_manifest
from crosscard.sync.sender.derived import DerivedWeights
from crosscard.sync.weights import tensors_of

Rename = Callable[[str], str]

_WRAPPER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module"}
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside any wrappers of `torch.compile` and data parallelism."""
    while inner := model._modules.get("module" if isinstance(model, _PARALLEL) else "_orig_mod"):
        model = inner
    return model


class Names:
    """Leaves out the tensors that match `exclude`, and gives the others to `rename`. Wrappers' parts go first."""

    def __init__(self, exclude: str | Iterable[str] | None = None, rename: Rename | None = None) -> None:
        listed = isinstance(exclude, Iterable) and not isinstance(exclude, str)
        patterns: list[Any] = list(exclude or ()) if listed or exclude is None else [exclude]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise UsageError(f"exclude is {exclude!r:.200}. Give shell patterns, such as ['v_head.*'].")
        if rename is not None and not callable(rename):
            raise UsageError(f"rename is {rename!r:.200}. Give a function from a trainer's name to the server's.")
        self.exclude, self._rename = patterns, rename
        self._sent_as: dict[str, str | None] = {}
        self._unchanged: list[str] | None = None
        self._derived: tuple[DerivedWeights | None, DerivedWeights | None] = (None, None)
        self._manifests: tuple[list[Any], list[TensorSpec]] = ([], [])

    def weights(self, weights: Any) -> Any:
        """`weights` as they are to be sent: a mapping for a Module or a mapping, and a stream for a stream."""
        if isinstance(weights, torch.nn.Module):
            weights = tensors_of(unwrapped(weights))
        if isinstance(weights, DerivedWeights):  # whose items would compute the whole model
            if weights is not self._derived[0]:
                self._derived = weights, weights.renamed(self.name_of)
            return self._derived[1]
        self.let_go()
        if isinstance(weights, Mapping):
            if (names := list(weights)) == self._unchanged:  # this runs before every sync
                return weights
            sent = dict(self._pairs(weights.items()))
            if all(self._sent_as.get(name) == name for name in names):
                self._unchanged = names
            return sent
        if isinstance(weights, Iterable) and not isinstance(weights, str | torch.Tensor):
            return self._stream(iter(weights))
        return weights

    def let_go(self) -> None:
        """Keep no trainer's tensors alive."""
        self._derived = (None, None)

    def manifest(self, rows: Iterable[Sequence[Any]]) -> list[TensorSpec]:
        """The manifest of the stream that `weights` makes. It is the same object for as long as `rows` are equal."""
        if not (isinstance(rows, list) and rows and rows == self._manifests[0]):
            specs = renamed(parse_manifest(rows), self.name_of)
            self._manifests = (list(rows) if isinstance(rows, list) else [], specs)
        return self._manifests[1]

    def name_of(self, name: str) -> str | None:
        """The name that a tensor is sent under, or None if it stays behind."""
        if name not in self._sent_as:
            plain = ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)
            if any(fnmatchcase(plain, pattern) or fnmatchcase(name, pattern) for pattern in self.exclude):
                self._sent_as[name] = None
                return None
            new = plain if self._rename is None else self._rename(plain)
            if not isinstance(new, str):
                raise UsageError(f"rename gave {new!r:.200} for {plain!r}. Return a name, or use `exclude`.")
            self._sent_as[name] = new
        return self._sent_as[name]

    def _pairs(self, items: Iterable[Any]) -> Iterator[Any]:
        """What is not a pair with a name passes as it is, for the sender to refuse."""
        origins: dict[str, str] = {}
        for item in items:
            if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
                yield item
            elif (name := self._sent_as.get(item[0]) or self.name_of(item[0])) is not None:
                if (first := origins.setdefault(name, item[0])) != item[0]:
                    raise UsageError(f"{first!r} and {item[0]!r} would both be sent as {name!r}. Check `rename`.")
                yield name, item[1]
            del item  # a stream may need this memory for its next tensor

    def _stream(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from self._pairs(items)
        except Exception:
            deque(islice(items, MAX_TENSORS), maxlen=0)  # other ranks wait in its collectives
            raise


def renamed(specs: Iterable[TensorSpec], name_of: Callable[[str], str | None]) -> list[TensorSpec]:
    """`specs` under new names, without those that get None. What is left of each tie stays tied."""
    roots: dict[str, str] = {}
    kept = []
    for spec in specs:
        if (name := name_of(spec.name)) is not None:
            root = roots.setdefault(spec.tied_to or spec.name, name)
            kept.append(spec._replace(name=name, tied_to=None if root == name else root))
    return kept
