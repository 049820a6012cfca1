"""Popular architectures as small random models. The table in docs/internals/proofs.md is made from these."""

from typing import NamedTuple

import torch

from tests.vllm.models import SMOL

TEXT = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "vocab_size": 1000,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 64}
VIT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 56, "patch_size": 14}
QWEN_VIT = {"hidden_size": 128, "intermediate_size": 256, "depth": 2, "num_heads": 2, "out_hidden_size": 256}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


class Architecture(NamedTuple):
    kind: str
    settings: dict = {}  # noqa: RUF012
    vision: dict | None = None
    """For a vision-language model, the rest of its config."""
    tokens: dict = {}  # noqa: RUF012
    """Its special tokens, by the setting that holds each one's number."""


ARCHITECTURES = {
    "llama": Architecture("dense", {"tie_word_embeddings": True}),
    "qwen2": Architecture("dense"),
    "qwen3": Architecture("dense"),
    "mistral": Architecture("dense", {"sliding_window": 32}),
    "gemma2": Architecture("dense", WINDOWS | {"query_pre_attn_scalar": 64}),
    "phi3": Architecture("dense", {"original_max_position_embeddings": 256}),
    "granite": Architecture("dense", {"attention_multiplier": 0.125, "residual_multiplier": 0.5}),
    "qwen3_moe": Architecture("experts", EXPERTS),
    "mixtral": Architecture("experts", LOCAL_EXPERTS),
    "olmoe": Architecture("experts", EXPERTS | {"num_key_value_heads": 4}),
    "lfm2": Architecture("hybrid", {"layer_types": ["conv", "full_attention"], "conv_dim": 256, "block_dim": 256}),
    "falcon_h1": Architecture("hybrid", MAMBA | {"mamba_d_ssm": 512}),
    "granitemoehybrid": Architecture(
        "hybrid",
        MAMBA
        | LOCAL_EXPERTS
        | {"layer_types": ["mamba", "attention"], "intermediate_size": 128, "shared_intermediate_size": 128}
        | {"position_embedding_type": "nope"},
    ),
    "qwen3_next": Architecture("hybrid", GATED_DELTA | EXPERTS | {"shared_expert_intermediate_size": 128}),
    "gemma3": Architecture(
        "vision-language",
        WINDOWS | {"query_pre_attn_scalar": 64},
        {"vision_config": VIT | {"vision_use_head": False}, "mm_tokens_per_image": 4},
        {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
    ),
    "llava": Architecture(
        "vision-language",
        {"model_type": "llama"},
        {"vision_config": VIT | {"model_type": "clip_vision_model"}, "image_seq_length": 16},
        {"image_token_index": "<image>"},
    ),
    "qwen2_5_vl": Architecture(
        "vision-language",
        rope(mrope_section=[8, 12, 12]),
        {"vision_config": QWEN_VIT | {"fullatt_block_indexes": [1]}},
        QWEN_TOKENS,
    ),
    "qwen3_5": Architecture(
        "vision-language",
        GATED_DELTA | rope(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25),
        {"vision_config": QWEN_VIT},
        QWEN_TOKENS,
    ),
}


def save(name, folder, processor=False):
    """A checkpoint. With `processor`, a vision-language one can be served, which takes torchvision."""
    import transformers as hf
    from safetensors.torch import load_file, save_file

    _, settings, vision, tokens = ARCHITECTURES[name]
    settings = TEXT | settings
    torch.manual_seed(0)
    if vision is None:
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **settings))
    else:
        numbers = {setting: 990 + number for number, setting in enumerate(tokens)}
        if processor:
            words = hf.AutoTokenizer.from_pretrained(SMOL)
            words.add_tokens(list(tokens.values()), special_tokens=True)
            words.add_tokens(["\n" * count for count in range(1, 5)])  # which vLLM looks up for Gemma
            numbers = {setting: words.convert_tokens_to_ids(token) for setting, token in tokens.items()}
            settings["vocab_size"] = len(words)
            _processor(name, words).save_pretrained(folder)
        config = hf.AutoConfig.for_model(name, text_config=settings, **vision, **numbers)
        model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    if name in ("gemma3", "llava"):  # a generated model is saved without a level that the published checkpoints have
        file = f"{folder}/model.safetensors"
        level = "vision_tower.vision_model.", "vision_tower."
        saved = {key.replace(*level).replace(*level[::-1]): each.clone() for key, each in load_file(file).items()}
        save_file(saved, file, {"format": "pt"})
    return str(folder)


def load(path, dtype=torch.float32, text_only=False):
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(path)
    if not hasattr(config, "vision_config"):
        return hf.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    whole = hf.AutoModelForImageTextToText.from_pretrained(path, dtype=dtype)
    if not text_only:
        return whole
    model = hf.AutoModelForCausalLM.from_config(config.text_config, dtype=dtype)
    model.model.load_state_dict(whole.model.language_model.state_dict())
    model.lm_head.load_state_dict(whole.lm_head.state_dict())
    return model


def _processor(name, words):
    import transformers as hf

    if name == "gemma3":
        roles = dict(zip(("boi_token", "eoi_token", "image_token"), ARCHITECTURES[name].tokens.values(), strict=True))
        words._set_model_specific_special_tokens(roles)
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 56, "width": 56}), words, image_seq_length=4)
    if name == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
        return hf.LlavaProcessor(images, words, 14, "default", num_additional_image_tokens=1)
    size = {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    if name == "qwen2_5_vl":
        return hf.Qwen2_5_VLProcessor(hf.Qwen2VLImageProcessor(**size), words, hf.Qwen2VLVideoProcessor(**size))
    size["patch_size"] = 16
    return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**size), words, hf.Qwen3VLVideoProcessor(**size))
