"""The tensors of a Qwen2 decoder."""

import math

LAYERS = 28
FULL_BYTES = 3_087_428_608

Group = dict[str, tuple[int, ...]]


def decoder_shapes(nbytes: float) -> list[Group]:
    """Qwen2.5-1.5B's 338 tensors, scaled in width to about `nbytes` of bf16."""
    scale = round(math.sqrt(nbytes / FULL_BYTES), 3)
    return decoder_groups(*(max(1, round(n * scale / 8)) * 8 for n in (1536, 256, 8960, 151936)))


def decoder_groups(hidden: int, keys: int, inner: int, vocabulary: int) -> list[Group]:
    """The tensors, in the groups that a server fuses."""
    groups: list[Group] = [{"embed_tokens.weight": (vocabulary, hidden)}]
    for layer in range(LAYERS):
        heads = {"q": hidden, "k": keys, "v": keys}
        parts: list[Group] = [
            {f"{name}_proj.weight": (rows, hidden) for name, rows in heads.items()},
            {f"{name}_proj.bias": (rows,) for name, rows in heads.items()},
            {"o_proj.weight": (hidden, hidden)},
            {"gate_proj.weight": (inner, hidden), "up_proj.weight": (inner, hidden)},
            {"down_proj.weight": (hidden, inner)},
            {"input_layernorm.weight": (hidden,)},
            {"post_attention_layernorm.weight": (hidden,)},
        ]
        groups += [{f"layers.{layer}.{name}": shape for name, shape in part.items()} for part in parts]
    return [*groups, {"norm.weight": (hidden,)}]
