"""A vLLM worker's model, as something that a receiver writes into."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from crosscard.serving import target
from crosscard.serving.fit import Parts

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
        self.parts = self.parts._replace(preserved=tuple(preserved))
        self.has_graphs = getattr(config.compilation_config.cudagraph_mode, "name", "NONE") != "NONE"


def _parts_of(model: Any) -> Parts:
    language = None
    with suppress(AttributeError, NotImplementedError):  # it is not multimodal
        language = model.get_language_model()
    path = next((name for name, module in model.named_modules() if module is language), "")
    towers = list(getattr(model, "_tower_model_names", ()))
    if path and hasattr(language, "compute_logits"):  # text needs nothing outside it
        others = [name for name, _ in (*model.named_children(), *model.named_parameters(recurse=False))]
        towers += [name for name in others if name != path.partition(".")[0]]
    return Parts(language=path and f"{path}.", towers=tuple(dict.fromkeys(towers)), renames=tuple(_renames(model)))


def _renames(model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    """transformers 5 renames parts of some checkpoints as it loads them, and vLLM knows only the checkpoints' names."""
    modules = dict(model.named_modules())
    layers = {name.rpartition(".")[2] for name in modules}
    if "block_sparse_moe" in layers and "mlp" not in layers:
        yield ".mlp.", ".block_sparse_moe."
    if any(vars(module).get("ckpt_gate_proj_name") == "w1" for module in modules.values()):
        yield ".experts.gate_up_proj", ".experts.w13"
        yield ".experts.down_proj", ".experts.w2"
    if "vision_tower.vision_model" in modules:
        yield "vision_tower.vision_model.", "vision_tower."
        yield "vision_tower.", "vision_tower.vision_model."
