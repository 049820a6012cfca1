"""A saved PEFT adapter, on its base model."""

from pathlib import Path
from typing import Any

import msgspec
import torch

from crosscard.checkpoint.files import Checkpoint, opened_whole
from crosscard.checkpoint.locate import ADAPTER_CONFIG, locate, read_json
from crosscard.errors import MismatchError, UsageError
from crosscard.sync.format.manifest import some

_WEIGHTS = "adapter_model.safetensors"


class _Config(msgspec.Struct):
    base_model_name_or_path: str | None = None


def load_adapter(folder: Path, base: str | None) -> torch.nn.Module:
    """The PEFT model. Its base stays in its files, which are mapped and not copied."""
    from peft import PeftModel

    with opened_whole(folder / _WEIGHTS) as file:
        saved = {name: file.get_tensor(name) for name in file.offset_keys()}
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
    try:
        adapted = PeftModel.from_pretrained(model, str(folder), torch_device="cpu").eval()
    except Exception as error:  # PEFT lets its own errors and torch's through
        raise MismatchError(f"The adapter does not fit {base!r} ({error!s:.300}). Check --base.") from error
    _refuse_partial(adapted, set(saved), base)
    return adapted  # type: ignore[no-any-return]


def _load_base(path: Path) -> Any:
    import transformers

    config = Checkpoint(path).config()
    kind = getattr(transformers, (getattr(config, "architectures", None) or [""])[0], None)
    if kind is None:
        raise UsageError(f"{path} has no config.json that names one of transformers' models. Check --base.")
    transformers.logging.disable_progress_bar()
    return kind.from_pretrained(path, config=config, dtype="auto")


def _refuse_partial(model: Any, saved: set[str], base: str) -> None:
    """PEFT skips the tensors that have no layer, and leaves a layer that has no tensor as it was made."""
    from peft import get_peft_model_state_dict

    loaded = get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    # PEFT also saves the base's embeddings where an adapter touches them.
    if odd := sorted(loaded - saved) or sorted(name for name in saved - loaded if "lora_" in name):
        raise MismatchError(f"The adapter's file and {base!r} do not both have {some(odd)}. Check --base.")
