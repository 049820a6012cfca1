"""Swaps running vLLM servers to a checkpoint. All that can be refused is refused before the first write."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from crosscard.checkpoint.files import Checkpoint
from crosscard.errors import MismatchError
from crosscard.integrations.vllm.client import VLLMSync
from crosscard.integrations.vllm.server import VLLMControl
from crosscard.serving.adapter import WHOLE_ADAPTER
from crosscard.serving.control import Connect
from crosscard.serving.policy import settings, ties
from crosscard.serving.policy.served import ServedModel
from crosscard.sync.format.manifest import parse_dtype
from crosscard.sync.report import Report

Tensors = Iterable[tuple[str, torch.Tensor]]
Track = Callable[[str, int | None, Tensors], Tensors]
"""Shows progress, given what is being done, the bytes that it covers, and the tensors as they pass."""

_SCANNED_VALUES = 4 << 20


class Pushed(NamedTuple):
    """What a push did."""

    report: Report
    adapter_name: str | None = None
    """The `model` to name in a request, where the servers took an adapter alone."""


def push_adapter(model: torch.nn.Module, version: int | None, compare_configs: bool, **options: Any) -> Pushed:
    """`options` are `VLLMSync`'s. The check of behaviour follows, as only that can tell a server with another base."""
    with VLLMSync(delta=False, check="warn" if compare_configs else None, **options) as sync:
        report = sync.send(model, version=_number(sync, version))
        return Pushed(report, sync.model_name if report.dense_reason == WHOLE_ADAPTER else None)


def push(checkpoint: Checkpoint, version: int | None, compare_configs: bool, track: Track, **options: Any) -> Pushed:
    """`options` are `VLLMSync`'s."""
    expected = _Expectation(checkpoint, compare_configs)

    class Sync(VLLMSync):
        def _control(self, url: str, timeout: float) -> VLLMControl:
            return _VettingControl(url, timeout, self._api_key, expected)

    with Sync(delta=False, check=None, **options) as sync:
        number = _number(sync, version)
        # This first reading also leaves the files in the page cache, which shortens the pause.
        expected.scan(track("Checking", checkpoint.nbytes, checkpoint.stream()))
        tensors = track("Sending", checkpoint.nbytes, checkpoint.stream())
        return Pushed(sync.send(tensors, checkpoint.manifest, version=number))


def _number(sync: VLLMSync, given: int | None) -> int:
    """By default, one more than the highest that a server holds. Waits for them."""
    sync.wait_for_servers()
    return 1 + max(server.status.version or 0 for server in sync._servers) if given is None else given


class _Expectation:
    """What a checkpoint needs of a server, beyond the names and shapes that any sync compares."""

    def __init__(self, checkpoint: Checkpoint, compare_configs: bool) -> None:
        self._checkpoint = checkpoint
        self._settings = settings.settings_of(checkpoint.config()) if compare_configs else {}
        self._largest = (0.0, "")

    def scan(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            for extreme in _extremes(tensor):
                if not math.isfinite(extreme):
                    raise MismatchError(f"The checkpoint's {name!r} holds {extreme}. Push one from before it diverged.")
                self._largest = max(self._largest, (abs(extreme), name))

    def vet(self, url: str, served: ServedModel, dtype: torch.dtype) -> None:
        if found := settings.differences(self._settings, served.settings):
            raise MismatchError(
                f"The server at {url} would compute another policy from this checkpoint: "
                f"{'; '.join(found).replace('the trainer', 'the checkpoint')}. Restart it from the checkpoint, or "
                "accept the difference with --ignore-config."
            )
        value, name = self._largest
        if not torch.tensor(value, dtype=torch.float64).to(dtype).isfinite():
            raise MismatchError(
                f"The checkpoint's {name!r} holds {value:g}, which is too large for the server's {dtype}. "
                "Start the server with another --dtype."
            )
        for one, other in ties.undeclared(served.ties, self._checkpoint.manifest):
            if not torch.equal(self._checkpoint[one], self._checkpoint[other]):
                raise MismatchError(
                    f"{one!r} and {other!r} differ in the checkpoint, and the server at {url} ties them. Restart it "
                    "from the checkpoint, with tie_word_embeddings false."
                )


def _extremes(tensor: torch.Tensor) -> Iterator[float]:
    if tensor.is_floating_point() and tensor.numel():
        for piece in tensor.reshape(-1).split(_SCANNED_VALUES):
            yield from map(float, piece.float().aminmax())


class _VettingControl(VLLMControl):
    def __init__(self, url: str, timeout: float, api_key: str | None, expected: _Expectation) -> None:
        super().__init__(url, timeout, api_key)
        self._expected = expected

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        served = super().prepare(request, timeout)
        dtype = parse_dtype(str(self._model_config.get("dtype", "float32")))
        self._expected.vet(self.url, served or ServedModel(), dtype)
        return served
