"""A saved PEFT adapter, on its base model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from crosscard.checkpoint.files import Checkpoint, read_tensors
from crosscard.checkpoint.locate import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_WEIGHTS,
    adapter_weights,
    folder_of,
    locate,
    read_json,
    tidied,
)
from crosscard.errors import MismatchError, UsageError
from crosscard.sync.format.manifest import some

_PREFIX = "base_model.model."


class _Config(msgspec.Struct):
    base_model_name_or_path: str | None = None


def load_adapter(path: Path, base: str | None) -> torch.nn.Module:
    """The PEFT model, with all that the adapter's file holds. Its base stays in its files, which are mapped."""
    from peft import PeftConfig, PeftModel

    folder, file = folder_of(path), adapter_weights(path)
    saved = read_tensors(file)
    if broken := [name for name, tensor in saved.items() if not tensor.isfinite().all()]:
        raise MismatchError(f"The adapter's {some(broken)} is not finite. Use one from before it diverged.")
    base = base or read_json(folder / ADAPTER_CONFIG, _Config).base_model_name_or_path
    if not base:
        raise UsageError(f"{folder / ADAPTER_CONFIG} names no base model. Give it with --base.")
    try:
        home = locate(base)
    except UsageError as error:
        raise UsageError(f"The adapter's base model was not found; give it with --base. {error}") from error
    model = _load_base(home)
    _resize_vocabulary(model, saved)
    with tidied(folder, without={*ADAPTER_WEIGHTS, *MODEL_WEIGHTS} - {file.name}) as view:
        try:
            config = PeftConfig.from_pretrained(str(view))
        except Exception as error:  # each kind of adapter has checks of its own
            raise UsageError(f"PEFT cannot read {folder / ADAPTER_CONFIG} ({error!s:.300}). Correct it.") from error
        try:
            adapted = PeftModel.from_pretrained(model, str(view), config=config, torch_device="cpu").eval()
        except Exception as error:  # PEFT lets its own errors and torch's through
            raise MismatchError(
                f"The adapter does not fit {base!r} ({error!s:.300}). Check --base, and its {ADAPTER_CONFIG}."
            ) from error
    _load_the_rest(adapted, saved, base)
    return adapted  # type: ignore[no-any-return]


def _load_base(path: Path) -> Any:
    import transformers

    config = Checkpoint(path).config()
    kind = getattr(transformers, (getattr(config, "architectures", None) or [""])[0], None)
    if kind is None:
        raise UsageError(f"{path} has no config.json that names one of transformers' models. Check --base.")
    transformers.logging.disable_progress_bar()
    # Transformers would put an adapter that lies beside the model on it.
    folder, others = folder_of(path), () if path.is_dir() else set(MODEL_WEIGHTS) - {path.name}
    with tidied(folder, without={ADAPTER_CONFIG, *others}) as view:
        source = view if path.is_dir() or path.name in MODEL_WEIGHTS else view / path.name
        try:
            model, loading = kind.from_pretrained(source, config=config, dtype="auto", output_loading_info=True)
        except ImportError as error:  # as for a quantised one
            raise UsageError(f"transformers cannot load the adapter's base from {path}: {error!s:.300}") from error
    model.name_or_path = model.config.name_or_path = str(folder)
    if missing := sorted(loading["missing_keys"]):  # which are now random
        raise MismatchError(f"The adapter's base at {path} lacks {some(missing)}. Check --base.")
    return model


def _resize_vocabulary(model: Any, saved: Mapping[str, torch.Tensor]) -> None:
    """PEFT saves the embeddings of a model that was given new tokens, and cannot load them into the old one."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    paths = [path for path, module in model.named_modules() if any(module is end for end in ends)]
    names = {_plain(name): tensor for name, tensor in saved.items()}
    rows = {path: len(names[key]) for path in paths if (key := f"{_PREFIX}{path}.weight") in names}
    if not (new := set(rows.values()) - {len(ends[0].weight)}):
        return
    tied = ends[1] is None or ends[1].weight is ends[0].weight
    if not tied and (lacking := [path for path in paths if path not in rows]):
        raise MismatchError(
            f"The adapter has a vocabulary of {max(new)} and its base of {len(ends[0].weight)}, but it does not hold "
            f"{some(lacking)}. Save it with save_embedding_layers=True, or give the resized model as --base."
        )
    model.resize_token_embeddings(max(new), mean_resizing=False)


@torch.no_grad()
def _load_the_rest(model: Any, saved: Mapping[str, torch.Tensor], base: str) -> None:
    """PEFT skips the tensors that have no layer, and leaves a layer that has no tensor as it was made."""
    from peft import get_peft_model_state_dict

    own, state = get_peft_model_state_dict(model, save_embedding_layers=False), model.state_dict()
    by_plain_name = {_plain(name): tensor for name, tensor in state.items()}
    places = {name: state.get(name, by_plain_name.get(_plain(name))) for name in saved if name not in own}
    misfits = [name for name, place in places.items() if place is None or place.shape != saved[name].shape]
    if odd := sorted(own.keys() - saved.keys()) or misfits:
        raise MismatchError(f"The adapter's file and {base!r} do not both have {some(odd)}. Check --base.")
    for name, place in places.items():
        if not _holds(place, saved[name]):
            place.copy_(saved[name])
    if lost := [name for name, place in places.items() if not _holds(place, saved[name])]:
        raise MismatchError(
            f"The adapter's {some(lost)} differs from another of its tensors, to which {base!r} ties it. Give a "
            "--base with tie_word_embeddings false."
        )


def _holds(place: torch.Tensor, values: torch.Tensor) -> bool:
    return torch.equal(place, values.to(place.dtype))


def _plain(name: str) -> str:
    """A file names a base's tensor with or without what PEFT has put around it."""
    return (
        name.replace(".modules_to_save.default.", ".modules_to_save.")
        .replace(".token_adapter.", ".")
        .replace(".base_layer.", ".")
    )
