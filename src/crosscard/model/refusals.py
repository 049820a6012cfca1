"""Why a server's model cannot take a trainer's tensor, and what to do about it."""

from collections.abc import Iterator
from types import TracebackType

import torch

from crosscard.errors import MismatchError
from crosscard.sync.format.manifest import TensorSpec

_VOCABULARY = ("embed", "lm_head", "wte", "output.weight")
_QUANTISED = ("absmax", "quant_state", "quant_map", "qweight", "qzeros", "weight_packed", "weight_scale", ".SCB")
SAME_MODEL = "Check that the trainer and the server hold the same model."
USE_AN_ADAPTER = (
    "Train a LoRA adapter and send that alone: start the server with --enable-lora, and pass lora='adapter'."
)
_QUANTISED_SERVER = (
    f"{USE_AN_ADAPTER} Or serve the unquantised checkpoint, and have the server quantise it as it loads "
    "(--quantization fp8)."
)


def is_packed(dtype: torch.dtype) -> bool:
    """Whether weights of this type mean nothing without their scales."""
    return dtype.itemsize == 1 or not dtype.is_floating_point


def takes_no_whole_weights(name: str, layer: str) -> MismatchError:
    return MismatchError(
        f"The server's checkpoint is quantised, so it cannot take whole or merged weights, such as {name!r} for its "
        f"{layer!r}. {_QUANTISED_SERVER}"
    )


def cannot_load(model: torch.nn.Module, spec: TensorSpec | None, error: Exception) -> MismatchError:
    """For the `error` that the model's loader raised while it had `spec`, or after the last tensor."""
    cause = f" ({type(error).__name__}: {error!s:.200})" if str(error) else ""
    start = f"The server's {type(model).__name__} cannot load"
    if spec is None:
        return MismatchError(f"{start} these tensors{cause}. {SAME_MODEL}")
    what = f"{start} {spec.name!r} of shape {tuple(spec.shape)}"
    names = {id(each): name for name, each in model.named_parameters()}
    place = next((each for each in _destinations(error.__traceback__) if id(each) in names), None)
    if place is None:
        return MismatchError(f"{what}{cause}. {name_advice(spec)}", finding="sync-name-mismatch")
    where = describe(model, names[id(place)], place)
    return MismatchError(f"{what} into its {where}{cause}. {shape_advice(spec, place)}", finding="sync-shape-mismatch")


def describe(model: torch.nn.Module, name: str, place: torch.Tensor) -> str:
    """A parameter or buffer of the server's, with its shape."""
    module = model.get_submodule(name.rpartition(".")[0])
    text = f"{name!r} of shape {tuple(place.shape)}"
    if tokens := getattr(module, "org_vocab_size", None):
        text += f", for a vocabulary of {tokens}"
    if (workers := getattr(module, "tp_size", 1)) > 1:
        text += f", on each of {workers} workers"
    return text


def name_advice(spec: TensorSpec) -> str:
    if any(part in spec.name for part in ("base_model.", ".base_layer.", "lora_")):
        return "That is a PEFT name: merge the adapters, and send the base model's names."
    if _is_quantised(spec):
        return "The trainer's weights are quantised: dequantise them as they are sent."
    if spec.name.startswith("module."):
        return "The prefix is DistributedDataParallel's: send the Module itself, or strip it with `rename`."
    pattern = spec.name.partition(".")[0] + ".*" if spec.name.count(".") < 3 else spec.name.rpartition(".")[0] + ".*"
    return (
        f"If the server has no use for it, as with a value head, leave it out with exclude=[{pattern!r}]. If it has "
        f"another name there, give the server the trainer's release of Transformers, or pass `rename`. {SAME_MODEL}"
    )


def shape_advice(spec: TensorSpec, place: torch.Tensor) -> str:
    if _is_quantised(spec):
        return name_advice(spec)
    if is_packed(place.dtype):
        return (
            f"The server's checkpoint is quantised, to {place.dtype}, and takes no whole weights. {_QUANTISED_SERVER}"
        )
    if any(part in spec.name for part in _VOCABULARY):
        return (
            "If the vocabularies differ, as after resize_token_embeddings, save the resized model and serve that. "
            + SAME_MODEL
        )
    return SAME_MODEL


def _is_quantised(spec: TensorSpec) -> bool:
    packed = spec.dtype in (torch.uint8, torch.int8) and spec.name.endswith("weight")
    return packed or any(part in spec.name for part in _QUANTISED)


def _destinations(traceback: TracebackType | None) -> Iterator[torch.Tensor]:
    """The parameters in hand where a loader failed, innermost first. Its own errors seldom name one."""
    if traceback is None:
        return
    yield from _destinations(traceback.tb_next)
    frame = traceback.tb_frame
    # Only arguments count: a loop's variable may be left from the tensor before.
    for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
        if isinstance(value := frame.f_locals.get(name), torch.nn.Parameter):
            yield value
