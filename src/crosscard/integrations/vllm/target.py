"""A vLLM worker's model, as something that a receiver writes into."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.model import target
from crosscard.model.fit import Parts
from crosscard.model.naming import Conversions
from crosscard.sync.format.manifest import TensorSpec

logger = logging.getLogger("vllm.crosscard")  # under vLLM's logger, so that it reaches the server's log


class VLLMTarget(target.ModelTarget):
    """A model target that speaks in vLLM's terms, and into its log."""

    server = "vLLM"
    wake_advice = "POST /wake_up?tags=weights"
    eager_advice = "Start it with --enforce-eager"
    logger = logger

    def __init__(self, model: torch.nn.Module, device: torch.device, loader: target.Loader) -> None:
        super().__init__(model, device, loader)
        self.parts = _parts_of(model)

    def configure(self, config: Any) -> None:
        """Take note of the server's `VllmConfig`."""
        preserved = getattr(config.model_config, "sleep_preserve_parameter_names", None) or ()
        self.parts = self.parts._replace(
            preserved=tuple(preserved),
            conversions=Conversions(config.model_config.hf_config),
            text_conversions=Conversions(config.model_config.hf_text_config),
        )
        self.has_graphs = getattr(config.compilation_config.cudagraph_mode, "name", "NONE") != "NONE"

    def accept(self, manifest: Sequence[TensorSpec], whole: bool = True) -> dict[str, torch.dtype]:
        if refusal := getattr(self._loader, "refusal", None):
            raise UsageError(refusal)
        return super().accept(manifest, whole)


def _parts_of(model: Any) -> Parts:
    language = None
    with suppress(AttributeError, NotImplementedError):  # it is not multimodal
        language = model.get_language_model()
    path = next((name for name, module in model.named_modules() if module is language), "")
    towers = list(getattr(model, "_tower_model_names", ()))
    if path and hasattr(language, "compute_logits"):  # text needs nothing outside it
        others = [name for name, _ in (*model.named_children(), *model.named_parameters(recurse=False))]
        towers += [name for name in others if name != path.partition(".")[0]]
    return Parts(
        language=path and f"{path}.", towers=tuple(dict.fromkeys(towers)), levels=tuple(_levels(model, towers))
    )


def _levels(model: torch.nn.Module, towers: Sequence[str]) -> Iterator[tuple[str, str]]:
    for path, module in model.named_modules():
        if path in towers and len(module._modules) == 1 and not module._parameters:
            yield path.rpartition(".")[2], next(iter(module._modules))
