"""The target behind `Receiver(address, module_or_mapping)`."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.sync.format.manifest import TensorSpec, check_shape, no_place, not_sent, some
from crosscard.sync.format.route import Route
from crosscard.sync.receiver.target import Target
from crosscard.sync.weights import Held, Survey, tensors_of


class HeldTarget(Target):
    """A Module or mapping with the sender's names and shapes, written in place.

    Its routes last from sync to sync, so they own no memory: a tensor that the user replaces is freed at once.
    They are valid from `check`, which finds each tensor still in its place and holds it there, until `let_go`.
    """

    follows_moves = True

    def __init__(self, weights: Held) -> None:
        if not isinstance(weights, torch.nn.Module | Mapping):
            raise UsageError(f"The weights are a {type(weights).__name__}. Pass a Module, or a mapping of tensors.")
        self._weights = weights
        self._survey: Survey | None = None
        self._accepted: dict[str, TensorSpec] = {}
        self._agreed: set[TensorSpec] = set()
        self._routes: list[Route] | None = None
        self._storages: list[torch.UntypedStorage] = []
        self._look()

    def manifest(self) -> Sequence[TensorSpec]:
        return self._look().manifest

    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        own = {spec.name: spec for spec in self._look().manifest}
        placed = {spec.tied_to or spec.name for spec in manifest if spec.name in own}
        if homeless := [spec.name for spec in manifest if (spec.tied_to or spec.name) not in placed]:
            raise no_place(homeless)
        self._accepted = {spec.name: own[spec.name] for spec in manifest if spec.name in own}
        fed = {spec.tied_to or spec.name for spec in self._accepted.values()}
        if missing := [spec.name for spec in own.values() if (spec.tied_to or spec.name) not in fed]:
            raise not_sent(missing)
        for spec in manifest:
            if spec.name in own:
                check_shape(spec.name, spec.shape, own[spec.name].shape)
        self._agreed, self._routes = set(own.values()), None
        return {name: spec.dtype for name, spec in self._accepted.items()}

    def check(self) -> None:
        tensors = tensors_of(self._weights)
        survey = self._look(tensors)
        survey.check_loaded()
        self._storages = list(map(torch.Tensor.untyped_storage, tensors.values()))
        if self._routes is None:
            if changed := sorted({spec.name for spec in self._agreed.symmetric_difference(survey.manifest)}):
                raise MismatchError(
                    f"The receiver's {some(changed)} changed in name, shape, dtype or tie. Sync again to reconnect."
                )
            self._routes = [Route.whole(name, _borrow(tensors[name])) for name in self._accepted]

    def open(self) -> Sequence[Route] | None:
        return self._routes

    def let_go(self) -> None:
        """The version is over, whether or not it arrived."""
        self._storages = []

    def _look(self, tensors: Mapping[str, torch.Tensor] | None = None) -> Survey:
        """Notice tensors that were replaced or moved since the last look."""
        tensors = tensors or tensors_of(self._weights)
        survey = Survey.of(tensors, self._survey)
        if survey is not self._survey:
            if unwritable := self._unwritable(tensors, survey):
                raise UsageError(
                    f"The receiver cannot write {some(unwritable)} in place. "
                    "Give it plain tensors: not sharded, expanded or conjugate views, nor copies made by a hook."
                )
            self._survey, self.device, self._routes = survey, survey.device, None
        return survey

    def _unwritable(self, tensors: Mapping[str, torch.Tensor], survey: Survey) -> list[str]:
        if survey.sharded:
            return list(tensors)
        owned = tensors.values()
        if isinstance(self._weights, torch.nn.Module):
            owned = dict(chain(self._weights.named_parameters(), self._weights.named_buffers())).values()
        live = {tensor.untyped_storage().data_ptr() for tensor in owned}
        return [
            name
            for name, tensor in tensors.items()
            if tensor.is_conj()
            or tensor.is_neg()
            or (
                tensor.numel()
                and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
            )
            or tensor.untyped_storage().data_ptr() not in live
        ]


def _borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor that does not keep its memory alive."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
