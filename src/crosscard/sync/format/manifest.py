"""Manifests: the names, dtypes and shapes of a version's tensors."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import torch

from crosscard.errors import MismatchError, UsageError

MAX_TENSORS = 250_000
MAX_NAME = 512
MAX_DIMS = 64
MAX_BYTES = 1 << 42
MAX_MANIFEST = (64 << 20) - 4096
"""Bytes as it is sent: a control message, less room for what goes with it."""
_LONGEST_ROW = 2 * 4 * MAX_NAME + 9 * MAX_DIMS + 64

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_WRAPPERS = {
    "base_model.model.": "PEFT's: merge the adapter, leave out its tensors, and strip the prefix and `.base_layer`",
    "_orig_mod.": "torch.compile's: pass `model._orig_mod`",
    "module.": "DistributedDataParallel's: pass `model.module`",
}


class TensorSpec(NamedTuple):
    """One row of a manifest: a tensor without its values."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    tied_to: str | None = None
    """An earlier tensor that this one is, under another name."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = _DTYPES.get("torch." + str(dtype).removeprefix("torch."))
    if found is None:
        raise UsageError(f"torch {torch.__version__} has no dtype {dtype!r:.200}. Name one such as 'bfloat16'.")
    return found


def parse_manifest(rows: Iterable[Sequence[Any]] | Mapping[str, Sequence[Any]]) -> list[TensorSpec]:
    """Checked specs from `(name, dtype, shape)` rows, or from a mapping of names to `(dtype, shape)`."""
    if isinstance(rows, Mapping):
        rows = ((name, *rest) if isinstance(rest, Sequence) else (name, rest) for name, rest in rows.items())
    if not isinstance(rows, Iterable):
        raise UsageError(f"The manifest is {rows!r:.200}. Give rows of (name, dtype, shape).")
    listed = list(islice(rows, MAX_TENSORS + 1))
    check_count(len(listed))
    specs: dict[str, TensorSpec] = {}
    for row in listed:
        spec = _parse_row(row)
        if spec.name in specs:
            raise MismatchError(f"The name {spec.name!r} appears twice. Give each tensor once.")
        if spec.tied_to is not None:
            first = specs.get(spec.tied_to)
            if first is None or first[1:] != (spec.dtype, spec.shape, None):
                raise MismatchError(
                    f"{spec.name!r} is tied to {spec.tied_to!r}, which must be an earlier, untied tensor "
                    f"of the same dtype and shape, {spec.dtype} {list(spec.shape)}."
                )
        specs[spec.name] = spec
    total = sum(spec.nbytes for spec in specs.values())
    if total > MAX_BYTES:
        raise UsageError(f"The weights take {total:,} bytes, and the limit is {MAX_BYTES:,}. Check their shapes.")
    if len(specs) * _LONGEST_ROW > MAX_MANIFEST:
        size = len(msgspec.msgpack.encode([(name, str(dtype), *rest) for name, dtype, *rest in specs.values()]))
        if size > MAX_MANIFEST:
            raise UsageError(
                f"The names and shapes of the {len(specs):,} tensors take {size:,} bytes, "
                f"and the limit is {MAX_MANIFEST:,}. Shorten the names, or fuse tensors."
            )
    return list(specs.values())


def check_count(tensors: int) -> None:
    if not 0 < tensors <= MAX_TENSORS:
        seen = f"more than {MAX_TENSORS:,}" if tensors else "no"
        raise UsageError(f"The weights hold {seen} tensors. A version needs 1 to {MAX_TENSORS:,}.")


def _parse_row(row: Sequence[Any]) -> TensorSpec:
    try:
        name, dtype, shape, tied_to = TensorSpec(*row)
        shape = tuple(map(operator.index, islice(shape, MAX_DIMS + 1)))
    except TypeError:
        raise UsageError(f"A manifest row is (name, dtype, shape), not {row!r:.200}.") from None
    for text in (name,) if tied_to is None else (name, tied_to):
        if not isinstance(text, str) or len(text) > MAX_NAME or not text.isprintable():
            raise UsageError(f"A tensor's name is at most {MAX_NAME} printable characters, not {text!r:.200}.")
    # An empty tensor's other sizes count too, as its strides are made from them.
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_BYTES:
        raise UsageError(
            f"{name!r} has the shape {list(shape)!s:.200}. "
            f"A tensor has at most {MAX_DIMS} dims and {MAX_BYTES:,} elements, and no negative size."
        )
    return TensorSpec(name, parse_dtype(dtype), shape, tied_to)


def check_cast(name: str, source: torch.dtype, wanted: torch.dtype) -> None:
    """Rounding between float formats is part of a sync; any other change of dtype is a mistake."""
    if not _can_cast(source, wanted):
        raise MismatchError(
            f"{name!r} is {source} on the sender and {wanted} on the receiver. "
            "Only floating-point dtypes are cast; give both sides the same dtype."
        )


@cache
def _can_cast(source: torch.dtype, wanted: torch.dtype) -> bool:
    packed = "_x2" in f"{source}{wanted}"
    floats = source.is_floating_point and wanted.is_floating_point and not packed
    return source == wanted or floats or (source.is_complex and wanted.is_complex)


def check_shape(name: str, sent: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(sent) != tuple(expected):
        raise MismatchError(
            f"{name!r} was sent with shape {list(sent)}, where {list(expected)} is expected. "
            "Check that both sides hold the same model.",
            finding="sync-shape-mismatch",
        )


def some(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def no_place(names: Sequence[str]) -> MismatchError:
    hints = [
        f"The prefix {prefix!r} is {fix}."
        for prefix, fix in _WRAPPERS.items()
        if any(name.startswith(prefix) for name in names)
    ]
    step = hints[0] if hints else "Check that both sides hold the same model."
    return MismatchError(f"The receiving model has no place for {some(names)}. {step}", finding="sync-name-mismatch")


def not_sent(names: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"The sender's weights lack {some(names)}. A version is the whole model: send every tensor.",
        finding="sync-name-mismatch",
    )
