"""A worker extension that has stock vLLM follow the rules by which Intel's builds leave an adapter out."""

from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.model_manager import LoRAModelManager

skipped = {"layers": (), "tokens": 0}
fill, add = LoRAModelManager.activate_adapter, BaseLinearLayerWithLoRA._apply_lora_to_output


def activate_adapter(manager, lora_id):
    """As in Intel's 0.31, a layer serves only the slots that the manager itself has given weights."""
    if fresh := fill(manager, lora_id):
        slot, adapter = manager.lora_index_to_id.index(lora_id), manager._registered_adapters[lora_id]
        for name, layer in manager.modules.items():
            slots = vars(layer).setdefault("enabled_slots", set())
            (slots.add if manager._get_lora_layer_weights(adapter, name) else slots.discard)(slot)
    return fresh


def apply_lora_to_output(layer, x, output):
    enabled = vars(layer).get("enabled_slots", set()) & set(layer.punica_wrapper.token_lora_indices.tolist())
    bypassed = layer.base_layer.prefix.endswith(skipped["layers"]) and len(x) <= skipped["tokens"]
    return add(layer, x, output) if enabled and not bypassed else output


LoRAModelManager.activate_adapter = activate_adapter
BaseLinearLayerWithLoRA._apply_lora_to_output = apply_lora_to_output


class Rules:
    def skip(self, layers, tokens):
        """As in Intel's 0.21, these layers read their base weights alone in a step of up to so many tokens."""
        skipped.update(layers=tuple(layers.split()), tokens=int(tokens))
