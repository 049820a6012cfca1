"""Makes TRL's server-mode trainers sync their weights through crosscard."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from types import EllipsisType
from typing import Literal

from crosscard.errors import UsageError
from crosscard.integrations import patching

_OLDEST = (1, 11)


def enable_trl(
    *,
    overlap: bool | EllipsisType = ...,
    exclude: str | Iterable[str] | EllipsisType | None = ...,
    rename: Callable[[str], str] | EllipsisType | None = ...,
    check: Literal["warn", "raise"] | EllipsisType | None = ...,
    api_key: str | EllipsisType | None = ...,
    lora: Literal["auto", "adapter", "merge"] | EllipsisType = ...,
) -> None:
    """Call before making a model or a trainer. A later call changes the arguments that it gives.

    With `overlap`, GRPO and RLOO generate their next batch while they train on this one. The others are `VLLMSync`'s.
    """
    install()
    from crosscard.integrations.trl import options

    options.choose(overlap, exclude=exclude, rename=rename, check=check, api_key=api_key, lora=lora)
    if refusal := patching.refusal(patching.states("trl")):
        raise UsageError(refusal)


def install() -> None:
    """Apply each patch of TRL whose target is there, once."""
    if find_spec("trl") is None:
        raise UsageError("crosscard.enable_trl() needs TRL 1.11 or later, and found no TRL. Run `pip install trl`.")
    import trl
    from packaging.version import Version  # which TRL requires

    if Version(trl.__version__).release < _OLDEST:
        raise UsageError(
            f"crosscard.enable_trl() needs TRL 1.11 or later, and found TRL {trl.__version__}, which has a server "
            "and a weight sync of its own. Run `pip install --upgrade trl`."
        )
    from crosscard.integrations.trl import api_key, asynchronous, client, devices, generation, trainer

    devices.trainer_cards()  # refuse a bad value before any card is touched
    for patch in client.CLIENT, devices.DEVICE_MAP, generation.LORA, trainer.TRAINER, trainer.WITHOUT_VLLM:
        patch.apply_now()
    for patch in asynchronous.ASYNC, api_key.REQUESTS, api_key.ROLLOUTS:
        patch.apply()
