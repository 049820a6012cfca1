"""The frozen base under a PEFT model's adapter, and how it stands to the servers'."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from crosscard.policy.base import (
    BaseAnswer,
    BaseQuery,
    Values,
    memory_of_values,
    patches_agree,
    rounding_explains,
    width_of,
)
from crosscard.policy.reading import outcome
from crosscard.policy.served import noise_of
from crosscard.sync.codec.sums import TensorSums
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.messages import rows_of
from crosscard.sync.weights import is_sharded, manifest_of, whole

_read_form = attrgetter("dtype", "shape", "device")


class Quantised(NamedTuple):
    """A linear layer that holds its weight in a form of its own."""

    layer: Any
    inputs: int
    outputs: int

    @classmethod
    def of(cls, layer: Any) -> "Quantised | None":
        inputs, outputs = (getattr(layer, f"{end}_features", None) for end in ("in", "out"))
        if not (isinstance(inputs, int) and isinstance(outputs, int)) or next(layer.children(), None):
            return None
        weight = layer._parameters.get("weight")
        plain = weight is not None and _is_plain(weight) and weight.numel() == inputs * outputs
        return None if plain else cls(layer, inputs, outputs)

    @property
    def shape(self) -> tuple[int, int]:
        """As in the checkpoint."""
        return (self.inputs, self.outputs) if self._transposed else (self.outputs, self.inputs)

    @property
    def _transposed(self) -> bool:
        """bitsandbytes makes a linear layer of GPT-2's transposed one."""
        return getattr(getattr(self.layer, "source_cls", None), "__name__", "") == "Conv1D"

    def patch(self, region: Values, dtype: torch.dtype) -> torch.Tensor:
        """The weights in `region`, as the layer's own kernel reads them."""
        down, across = (torch.arange(size) * step for size, step in zip(region.shape, region.strides, strict=True))
        places = region.offset + down[:, None] + across
        rows, columns = places // self.shape[1], places % self.shape[1]
        rows, columns = (columns, rows) if self._transposed else (rows, columns)
        wanted, among = columns.unique(return_inverse=True)
        device = next(iter((*self.layer.parameters(), *self.layer.buffers()))).device
        # Given an input that needs no gradient, bitsandbytes may pack its weights for a CPU, past training them.
        units = torch.nn.functional.one_hot(wanted, self.inputs).to(device, dtype).requires_grad_()
        layer = copy.copy(self.layer)  # the trainer may be running it, on another thread
        layer._parameters, layer._buffers, layer.bias = dict(layer._parameters), dict(layer._buffers), None
        with torch.no_grad():
            return layer.forward(units).float().cpu()[among, rows]  # type: ignore[no-any-return]


class Base:
    """Its tensors, under the names that they are sent by. `is_quantised` is what the model's config says."""

    def __init__(self, is_quantised: bool, timeout: float) -> None:
        self._is_quantised = is_quantised
        self.tensors: dict[str, torch.Tensor] = {}
        self.layers: dict[str, Quantised] = {}
        """The quantised ones, by the name of their weight."""
        self._watched: list[torch.Tensor] = []
        self._owners: list[str] = []
        self._wrapped = False
        self._sums = TensorSums(timeout)
        self._seen: tuple[list[Any], Totals] | None = None
        self._looked: tuple[list[Any], Totals] | None = None

    @property
    def is_quantised(self) -> bool:
        return self._is_quantised or bool(self.layers)

    @property
    def noise(self) -> float:
        """The relative error that quantisation leaves in a layer's output."""
        widths = [width_of(each.layer, each.inputs * each.outputs) for each in self.layers.values()]
        return noise_of(min(widths, default=4)) if self.is_quantised else 0.0

    def add(self, name: str, tensor: torch.Tensor, owner: str | None = None) -> None:
        """With an `owner`, it is a code or a scale of that quantised weight."""
        if tensor.is_meta:  # offloaded by accelerate, which alone can read it
            return
        scales = getattr(tensor, "quant_state", None)
        for each in (tensor, scales.absmax) if scales else (tensor,):
            self._watched.append(each)
            self._owners.append(owner or name)
            self._wrapped |= memory_of_values(each) is not each
        # A quantised model's experts are no linear layers, and have names of their scheme's own.
        if owner is None and not (self._is_quantised and ".experts." in name):
            self.tensors[name] = tensor

    def look(self) -> Callable[[], list[bool] | None]:
        """Start to read every tensor. What is returned says which differ from when they were last `accept`ed.

        It gives None where that cannot be told, as after a cast.
        """
        tensors = [memory_of_values(each) for each in self._watched] if self._wrapped else self._watched
        sums, forms = self._sums.start(tensors), list(map(_read_form, tensors))

        def changed() -> list[bool] | None:
            self._looked = forms, sums()
            if self._seen is None or self._seen[0] != forms:
                return None
            return (self._looked[1] != self._seen[1]).tolist()  # type: ignore[no-any-return]

        return changed

    def accept(self) -> None:
        self._seen = self._looked

    def names(self, flags: Sequence[bool]) -> set[str]:
        return set(compress(self._owners, flags))

    def query(self) -> BaseQuery:
        dtype = self._dtype()
        coded = [TensorSpec(name, dtype, each.shape) for name, each in self.layers.items()]
        return BaseQuery(rows_of([*manifest_of(self.tensors), *coded]), list(self.layers))

    def unlike(self, answers: Sequence[BaseAnswer], changed: Collection[str]) -> list[dict[str, str]]:
        """For each server, the tensors that it does not hold, each as `different`, `absent` or `unreadable`.

        `changed` are known to differ from what it held before. With a sharded model, every rank must call this.
        """
        sorted_ = [_Evidence(answer, self.noise, self._is_rounded()) for answer in answers]
        found: list[dict[str, str]] = [{} for _ in answers]
        for name in (*self.tensors, *self.layers):
            own = self.layers.get(name) or whole(self.tensors[name]).detach()
            for evidence, unlike in zip(sorted_, found, strict=True):
                if (verdict := evidence.judge(name, own, self._dtype(), name in changed)) != "equal":
                    unlike[name] = verdict
        return found

    def _dtype(self) -> torch.dtype:
        return next((each.dtype for each in self.tensors.values() if each.is_floating_point()), torch.float32)

    def _is_rounded(self) -> bool:
        """Whether each quantised weight is the nearest level to the checkpoint's."""
        return all(type(each.layer).__module__.startswith("bitsandbytes") for each in self.layers.values())


class _Evidence:
    """One server's answer, by tensor."""

    def __init__(self, answer: BaseAnswer, own_noise: float, own_rounded: bool) -> None:
        self._answer, self._spare = answer, set(answer.spare)
        self._inexact = bool(own_noise or answer.noise)
        self._noise = None if own_rounded and not answer.calibrated else (own_noise**2 + answer.noise**2) ** 0.5
        self._readings, self._patches = _by_name(answer.readings), _by_name(answer.patches)
        self._sums = _by_name(answer.row_sums)

    def judge(self, name: str, own: torch.Tensor | Quantised, dtype: torch.dtype, changed: bool) -> str:
        readings = self._readings[name]
        if name in self._spare:
            return "equal"
        if not readings:
            return "equal" if isinstance(own, torch.Tensor) and not own.numel() else "absent"
        if isinstance(own, Quantised) or self._patches[name]:
            return "different" if changed or not all(self._agreeing_patches(name, own, dtype)) else "equal"
        found = outcome(own, readings)
        if found == "unreadable" and not changed and (self._inexact or all(each.digest for each in readings)):
            return "equal"  # the same values, in an order of the server's own; or no way to tell, and none to send
        if found == "different" and self._inexact and not changed and self._was_cast(own, name):
            return "equal"
        return found

    def _agreeing_patches(self, name: str, own: torch.Tensor | Quantised, dtype: torch.dtype) -> Iterator[bool]:
        for theirs in self._patches[name]:
            patch = own.patch(theirs, dtype) if isinstance(own, Quantised) else theirs.within(own).float().cpu()
            yield patches_agree(patch, theirs.tensor().view(theirs.shape), self._noise)

    def _was_cast(self, own: torch.Tensor, name: str) -> bool:
        """Each side may have loaded the checkpoint in a dtype of its own."""
        alike = own.itemsize == 2 and all(each.dtype == str(own.dtype) for each in self._readings[name])
        sums = self._sums[name]
        return bool(sums) and not alike and all(rounding_explains(each.within(own), each.tensor()) for each in sums)


def _by_name(items: Sequence[Any]) -> dict[str, list[Any]]:
    grouped = defaultdict(list)
    for item in items:
        grouped[item.name].append(item)
    return grouped


def _is_plain(weight: torch.Tensor) -> bool:
    wrapped = hasattr(weight, "__tensor_flatten__") and not is_sharded(weight)
    return weight.is_floating_point() and weight.itemsize > 1 and not wrapped
