"""Describes a vLLM worker's model to a trainer."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from crosscard.model.target import ModelTarget
from crosscard.policy import saved, settings
from crosscard.policy.config_form import levels, plain, values_of
from crosscard.policy.generation import NEUTRAL, Generation, sampling_of, stops_of
from crosscard.policy.served import ServedModel, noise_of

_RESTATED = r"(vision|vit)_config\.(num_hidden_layers|vision_use_head)"
"""vLLM builds a tower only as far as the layer whose output is used."""
_WIDTHS = ("bits", "num_bits", "weight_bits", "w_bit")
_USUAL_BITS = 4


def describe(worker: Any, target: ModelTarget) -> ServedModel:
    config = worker.vllm_config
    return ServedModel(
        settings=_settings(config),
        noise=_noise(worker),
        tied=target.ties_output_layer(bool(getattr(config.model_config.hf_text_config, "tie_word_embeddings", False))),
        ties=target.ties,
        spare=target.spare,
        buffers=target.buffers,
    )


def describe_base(worker: Any) -> ServedModel:
    """For a trainer that sends an adapter, which the server holds apart even where it ties the layers under it."""
    return ServedModel(settings=_settings(worker.vllm_config), noise=_noise(worker))


def _settings(config: Any) -> dict[str, Any]:
    model = config.model_config
    file = saved.read(model.hf_config_path or model.model, model.revision, "config.json")
    overrides = model.hf_overrides
    if not isinstance(overrides, Mapping):  # a function, whose work shows only in the config itself
        file, overrides = values_of(model.hf_config), {}
    window = config.cache_config.sliding_window
    return settings.of_server(
        model.hf_config, file, overrides, model.max_model_len, _generation(model), _RESTATED, window
    )


def _generation(model: Any) -> Generation:
    own = _generation_config(model.hf_config_path or model.model, model.revision)
    used = own if model.generation_config in ("auto", "vllm") else _generation_config(model.generation_config, None)
    # vLLM says which defaults it takes. Left to read the file itself, it would ask a hub.
    asked = copy.copy(model)
    asked.try_get_generation_config = lambda: NEUTRAL | sampling_of(used or {}) if used is not None else {}
    taken = {
        name.replace("max_tokens", "max_new_tokens"): each for name, each in asked.get_diff_sampling_param().items()
    }
    folder = saved.folder_of(model.tokenizer, model.tokenizer_revision, "tokenizer_config.json")
    end = (saved.read(model.tokenizer, model.tokenizer_revision, "tokenizer_config.json") or {}).get("eos_token")
    return Generation(
        sampling={name: value for name, value in sampling_of(taken).items() if name in taken},
        saved=sampling_of(own or {}),
        stops=None if used is None else stops_of(used),
        processors=[str(plain(each)) for each in model.logits_processors or ()],
        has_tokenizer=not model.skip_tokenizer_init,
        end_token=end.get("content") if isinstance(end, dict) else end,
        tokenizer=str(folder) if folder and _as_at_start(folder) else None,
    )


def _generation_config(source: str, revision: str | None) -> dict[str, Any] | None:
    if (found := saved.read(source, revision, "generation_config.json")) is not None:
        return found
    if (found := saved.read(source, revision, "config.json")) is None:
        return None
    return {name: value for each in reversed(levels(found)) for name, value in each.items() if value is not None}


def _as_at_start(folder: Path) -> bool:
    import psutil

    with suppress(OSError, psutil.Error):
        files = [folder, *folder.glob("*token*"), *folder.glob("chat_template*")]
        # A link counts too, as one that names the latest checkpoint does.
        written = [each.lstat().st_ctime for each in files if each.is_symlink() or each.is_file()]
        return bool(max(written) < psutil.Process().create_time())
    return False


def _noise(worker: Any) -> float:
    model = worker.vllm_config.model_config
    widths = list(_cache_widths(worker.model_runner))
    if model.quantization:
        # A kernel may keep its weights out of sight, or each code in a wider type.
        declared = _declared_widths(plain(getattr(model.hf_config, "quantization_config", None)))
        widths += [*_layer_widths(worker.get_model()), *declared] or [_USUAL_BITS]
    narrowest = min(widths, default=16)
    return noise_of(narrowest) if narrowest < 16 else float(torch.finfo(model.dtype).eps / 2)


def _layer_widths(model: torch.nn.Module) -> Iterator[int]:
    """The bits for each weight in the quantised layers. Rounding down takes off what a kernel pads."""
    for layer in model.modules():
        if getattr(layer, "quant_method", None) is None:
            continue
        held = {name: each for name, each in vars(layer).items() if isinstance(each, torch.Tensor)}
        held |= dict(layer.named_parameters()) | dict(layer.named_buffers())
        if experts := getattr(layer, "local_num_experts", 0):  # whose last matrices have one size, gated or not
            weights = experts * getattr(layer, "hidden_size", 0) * getattr(layer, "intermediate_size_per_partition", 0)
            held = {name: each for name, each in held.items() if name.startswith("w2")}
        elif rows := getattr(layer, "num_embeddings_per_partition", 0):
            weights = rows * getattr(layer, "embedding_dim", 0)
        else:
            inputs = getattr(layer, "input_size_per_partition", getattr(layer, "input_size", 0))
            weights = inputs * sum(getattr(layer, "output_partition_sizes", None) or [getattr(layer, "output_size", 0)])
        # The codes are the largest tensor. The others are scales, or the same codes in another order.
        codes = [each.nbytes for each in held.values() if each.itemsize == 1 or not each.is_floating_point()]
        if weights and codes and 2 <= (bits := 8 * max(codes) // weights) < 16:
            yield bits


def _declared_widths(values: Any) -> Iterator[int]:
    for name, value in values.items() if isinstance(values, dict) else ():
        if name in _WIDTHS and isinstance(value, int) and value < 16:
            yield value
        yield from _declared_widths(value)


def _cache_widths(runner: Any) -> Iterator[int]:
    """The bits for each key and value in the quantised caches."""
    for group in getattr(getattr(runner, "kv_cache_config", None), "kv_cache_groups", ()):
        holder = getattr(group, "kv_cache_spec", group)  # from 0.36, the group itself holds each layer's
        for spec in getattr(holder, "kv_cache_specs", {"": holder}).values():
            if not (getattr(spec, "head_size", 0) and getattr(spec, "num_kv_heads", 0)) or spec.dtype.itemsize > 1:
                continue
            latent = any("MLA" in each.__name__ for each in type(spec).__mro__)  # one vector for key and value
            size = spec.head_size + (0 if latent else getattr(spec, "head_size_v", None) or spec.head_size)
            page = getattr(spec, "real_page_size_bytes", None) or spec.page_size_bytes
            values = (getattr(spec, "num_states", None) or spec.block_size) * spec.num_kv_heads * size
            yield max(2, min(8, 8 * page // values))
