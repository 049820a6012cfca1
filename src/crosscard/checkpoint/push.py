"""Swaps running vLLM servers to a checkpoint. All that can be refused is refused before the first write."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from crosscard.checkpoint.files import Checkpoint
from crosscard.checkpoint.locate import folder_of, saved_json
from crosscard.errors import MismatchError
from crosscard.integrations.vllm.client import VLLMSync
from crosscard.policy import generation, settings
from crosscard.policy.adapter import WHOLE_ADAPTER
from crosscard.policy.config_form import levels, values_of
from crosscard.policy.served import ServedModel
from crosscard.sync.format.manifest import parse_dtype
from crosscard.sync.report import Report
from crosscard.text import printable
from crosscard.trainer import scoring, ties, tokenizer
from crosscard.trainer.http_api import HttpApi

Tensors = Iterable[tuple[str, torch.Tensor]]
Track = Callable[[str, int | None, Tensors], Tensors]
"""Shows progress, given what is being done, the bytes that it covers, and the tensors as they pass."""
Vet = Callable[[HttpApi, ServedModel, torch.dtype], None]
"""Refuses a server, once it has said what it holds and before any write."""

_SCANNED_VALUES = 4 << 20


class Pushed(NamedTuple):
    """What a push did."""

    report: Report
    adapter_name: str | None = None
    """The `model` to name in a request, where the servers took an adapter alone."""
    base_tensors: int = 0
    """How many tensors of an adapter's base differed in the servers, and were sent with it."""


def push_adapter(
    model: torch.nn.Module, path: Path, version: int | None, compare_configs: bool, **options: Any
) -> Pushed:
    """`model` has the adapter that is saved at `path`. `options` are `VLLMSync`'s."""
    base = scoring.language_model(model)
    expected = _Settings(base.config, folder_of(path), Path(base.name_or_path)) if compare_configs else None

    def vet(api: HttpApi, served: ServedModel, dtype: torch.dtype) -> None:
        if expected:
            expected.vet(api, served)

    with _vetting(vet, path, check="raise", **options) as sync:
        sync.policy.compares_settings = compare_configs
        report = sync.send(model, version=version)
        return Pushed(report, sync.model_name if report.dense_reason == WHOLE_ADAPTER else None, len(report.repaired))


def push(checkpoint: Checkpoint, version: int | None, compare_configs: bool, track: Track, **options: Any) -> Pushed:
    """`options` are `VLLMSync`'s."""
    expected = _Expectation(checkpoint, compare_configs)
    with _vetting(expected.vet, checkpoint.folder, check=None, **options) as sync:
        sync.wait_for_servers()
        # This first reading also leaves the files in the page cache, which shortens the pause.
        expected.scan(track("Checking", checkpoint.nbytes, checkpoint.stream()))
        tensors = track("Sending", checkpoint.nbytes, checkpoint.stream())
        return Pushed(sync.send(tensors, checkpoint.manifest, version=version))


def _vetting(vet: Vet, source: Path, **options: Any) -> VLLMSync:
    sync = VLLMSync(delta=False, **options)
    sync.origin = str(source)
    sync.policy.vet = lambda server, served: vet(server.api, served, parse_dtype(server.status.dtype))
    return sync


class _Settings:
    """All but the weights that decides what a checkpoint generates. The first of `folders` to have a file counts."""

    def __init__(self, config: Any, *folders: Path) -> None:
        self._config = settings.settings_of(config)
        self._tokenizer = next((each for each in map(tokenizer.load, folders) if each is not None), None)
        files = (saved_json(folder, "generation_config.json") for folder in folders)
        self._generation = next((each for each in files if each is not None), None)
        self._ends = {token for each in levels(values_of(config)) for token in generation.stops_of(each)}

    def vet(self, api: HttpApi, served: ServedModel) -> None:
        found = settings.differences(self._config, served.settings)
        found = [each.replace("the trainer", "the checkpoint") for each in found]
        adds = settings.generation_of(served.settings)
        if self._generation is None:
            # A folder with no such file asks for nothing, but that the server stop where its config does.
            stops = [*self._ends, *(adds.stops or ())]
        else:
            stops = generation.stops_of(self._generation)
            found += generation.against_checkpoint(self._generation, adds)
        found += tokenizer.differences(self._tokenizer, stops, api, adds)
        if found:
            raise MismatchError(
                printable(f"The server at {api.url} would not generate as this checkpoint does: {'; '.join(found)}. ")
                + "Restart it from the checkpoint, or accept the difference with --ignore-config."
            )


class _Expectation:
    """What a checkpoint needs of a server, beyond the names and shapes that any sync compares."""

    def __init__(self, checkpoint: Checkpoint, compare_configs: bool) -> None:
        self._checkpoint = checkpoint
        self._settings = None
        if compare_configs:
            config = checkpoint.config() or saved_json(checkpoint.folder, "config.json")
            self._settings = _Settings(config, checkpoint.folder)
        self._largest = (0.0, "")

    def scan(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            for extreme in _extremes(tensor):
                if not math.isfinite(extreme):
                    raise MismatchError(f"The checkpoint's {name!r} holds {extreme}. Push one from before it diverged.")
                self._largest = max(self._largest, (abs(extreme), name))

    def vet(self, api: HttpApi, served: ServedModel, dtype: torch.dtype) -> None:
        if self._settings:
            self._settings.vet(api, served)
        value, name = self._largest
        if not torch.tensor(value, dtype=torch.float64).to(dtype).isfinite():
            raise MismatchError(
                f"The checkpoint's {name!r} holds {value:g}, which is too large for the server's {dtype}. "
                "Start the server with another --dtype."
            )
        for one, other in ties.undeclared(served.ties, self._checkpoint.manifest):
            if not torch.equal(self._checkpoint[one], self._checkpoint[other]):
                raise MismatchError(
                    f"{one!r} and {other!r} differ in the checkpoint, and the server at {api.url} ties them. Restart "
                    "it from the checkpoint, with tie_word_embeddings false."
                )


def _extremes(tensor: torch.Tensor) -> Iterator[float]:
    if tensor.is_floating_point() and tensor.numel():
        for piece in tensor.reshape(-1).split(_SCANNED_VALUES):
            yield from map(float, piece.float().aminmax())
