"""The model that is trained: that of the other suites, but shallower where it is too small to get narrower."""

from typing import Any

from crosscard.bench.shapes import LAYERS, Group
from crosscard.bench.vllm import model

_NARROWEST_BYTES = 3e7
"""Of a model with one head."""


def config_for(nbytes: float) -> dict[str, Any]:
    layers = min(LAYERS, max(1, round(LAYERS * nbytes / _NARROWEST_BYTES)))
    return model.config_for(nbytes) | {"num_hidden_layers": layers}


def groups_for(nbytes: float) -> list[Group]:
    embeddings, *layers, norm = model.groups_for(nbytes)
    return [embeddings, *layers[: len(layers) // LAYERS * config_for(nbytes)["num_hidden_layers"]], norm]
