"""Compares the base under a trainer's adapter with a server's, though either may be quantised.

Plain tensors are compared by checksum. Of a quantised layer, both sides read a patch of weights by passing unit
vectors through it.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from crosscard.policy.reading import Reading
from crosscard.sync.messages import Rows

PATCH = (64, 128)
"""Outputs, and inputs. Those span a whole group, so a patch has the outliers that set its scales."""

_GROUP = 16
"""The fewest inputs in a row that any scheme gives one scale."""
_SLOPE = 0.03
_MARGIN = 2.5
_ROUNDING = torch.finfo(torch.bfloat16).eps
_TINY = torch.finfo(torch.float16).smallest_normal * torch.finfo(torch.float16).eps
_ROW_VALUES = 1 << 22


class BaseQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The trainer's base. A quantised layer has one weight, in the shape that it stands for."""

    manifest: Rows
    quantised: list[str] = []


class Values(msgspec.Struct, frozen=True, array_like=True):
    """Numbers that a worker has read from the region of the tensor `name` with this shape, strides and offset."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    data: bytes

    @classmethod
    def of(cls, name: str, shape: Sequence[int], strides: Sequence[int], offset: int, values: torch.Tensor) -> "Values":
        return cls(name, tuple(shape), tuple(strides), offset, values.float().cpu().numpy().tobytes())

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(self.data, np.float32).copy())

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        whole = whole.contiguous()
        return whole.as_strided(self.shape, self.strides, int(whole.storage_offset()) + self.offset)


class BaseAnswer(msgspec.Struct, frozen=True):
    """What a server holds of a trainer's base."""

    readings: list[Reading] = []
    patches: list[Values] = []
    """Of each layer that either side has quantised, as [outputs, inputs]."""
    row_sums: list[Values] = []
    """Of each other tensor, where there are such layers."""
    together: list[list[str]] = []
    """The tensors, in the sets in which it can be sent them."""
    spare: list[str] = []
    """The tensors that it does without."""
    noise: float = 0.0
    """The relative error of its quantised weights. Zero where it has none."""
    calibrated: bool = False
    """Whether those come from a quantised checkpoint, whose values need not be the nearest to the original's."""
    lost: bool = False
    """Whether its base holds part of a version, or was discarded."""


def joined(parts: Sequence[BaseAnswer]) -> BaseAnswer:
    """One server's answer, from its workers'."""
    return BaseAnswer(
        readings=[each for part in parts for each in part.readings],
        patches=[each for part in parts for each in part.patches],
        row_sums=[each for part in parts for each in part.row_sums],
        together=[each for part in parts for each in part.together],
        spare=sorted({name for part in parts for name in part.spare}),
        noise=max(part.noise for part in parts),
        calibrated=any(part.calibrated for part in parts),
        lost=any(part.lost for part in parts),
    )


def width_of(layer: torch.nn.Module, weights: int) -> float:
    """The bits that a quantised layer holds for each of its `weights`. Its largest tensor is the codes."""
    held = map(memory_of_values, (*layer.parameters(), *layer.buffers()))
    return min(8, max(2, 8 * max((each.nbytes for each in held), default=0) // weights))


def memory_of_values(tensor: Any) -> torch.Tensor:
    """What holds this rank's part of a sharded tensor, or the codes of one of torchao's."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor  # type: ignore[no-any-return]


def patches_agree(own: torch.Tensor, theirs: torch.Tensor, noise: float | None) -> bool:
    """Whether both could be the same weights, quantised with this `noise`, or with None, each to its nearest level.

    Rounding to the nearest level never turns two values of a group around. So that test sees a difference far below the
    scheme's own error, such as a merged adapter.
    """
    own, theirs = own.double(), theirs.double()
    if not (own.any() and theirs.any()):
        return torch.equal(own, theirs)
    slope = float((own * theirs).sum() / own.square().sum())
    unexplained = 1 - slope * float((own * theirs).sum() / theirs.square().sum())
    if not abs(slope - 1) <= _SLOPE + 2 * unexplained:
        return False
    if noise is not None:
        return unexplained <= (_MARGIN * noise) ** 2
    for one, other in zip(own.split(_GROUP, 1), theirs.split(_GROUP, 1), strict=True):
        if ((one[:, :, None] - one[:, None]) * (other[:, :, None] - other[:, None]) < 0).any():
            return False
    return True


def row_sums(values: torch.Tensor) -> torch.Tensor:
    """Each row's values, added with fixed signs."""
    return _over_rows(values, slack=False)


def rounding_explains(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether `theirs` are the `row_sums` of `own`, but for a cast of either to 16 bits."""
    return bool(((row_sums(own) - theirs).abs() <= _over_rows(own, slack=True)).all())


def _over_rows(values: torch.Tensor, slack: bool) -> torch.Tensor:
    rows = values.detach().reshape(len(values) if values.ndim else 1, -1)
    width = rows.shape[1]
    signs = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)).to(rows.device)

    def of(part: torch.Tensor) -> torch.Tensor:
        if not slack:
            return (part * signs).sum(1)
        # At worst every error has one sign. Over many values, they add up as noise does.
        return _ROUNDING * part.abs().sum(1).minimum(4 * part.norm(dim=1)) + _TINY * width

    return torch.cat([of(part.float()) for part in rows.split(max(1, _ROW_VALUES // width))]).cpu()
