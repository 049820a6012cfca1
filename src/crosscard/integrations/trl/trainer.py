"""Hooks into the base class of TRL's trainers."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.trl import api_key, devices, metrics, trainers
from crosscard.integrations.trl.client import AsyncWeightTransfer
from crosscard.trainer.addresses import server_urls

_SAMPLING_MASKS = "0.28.0"


def install() -> None:
    patching.apply_now("trl-trainer", _patch)
    patching.apply_now("trl-without-vllm", lambda _: _adapt_modules())


def _patch(module: Any) -> None:
    from transformers import Trainer

    from crosscard.integrations.trl.callback import SyncCallback

    base = module._BaseTrainer
    construct, write_log = base.__init__, base.log
    signature = inspect.signature(Trainer.__init__)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        config = signature.bind_partial(self, *args, **kwargs).arguments.get("args")
        if config is not None:
            _configure(config)
        _adapt_modules()
        construct(self, *args, **kwargs)
        if getattr(config, "use_vllm", hasattr(config, "weight_sync_steps")):
            trainers.known.add(self)
            self.add_callback(SyncCallback(self))

    @functools.wraps(write_log)
    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(metrics.take())
        write_log(self, logs, *args, **kwargs)
        # An asynchronous trainer has no such connection, and its samples are off-policy by design.
        if connection := getattr(trainers.client_of(self), "_crosscard", None):
            connection.watch.logs(logs, self.args, self.model)

    base.__init__, base.log = __init__, log


def _configure(config: Any) -> None:
    if getattr(config, "use_vllm", False) and getattr(config, "vllm_mode", "server") != "server":
        raise UsageError(
            f"crosscard syncs to a vLLM server, and this trainer has vllm_mode={config.vllm_mode!r} (TRL's default is "
            "'colocate'). Set vllm_mode='server', or remove crosscard.enable_trl()."
        )
    if hasattr(config, "vllm_server_base_url") and (urls := server_urls()):
        config.vllm_server_base_url = urls[0]
    if hasattr(config, "weight_sync_steps"):
        api_key.authorise_async(config.vllm_server_base_url)
    devices.confine(config)


def _adapt_modules() -> None:
    """Adapt the TRL modules imported so far. TRL loads each trainer's lazily, but always before it is made."""
    from trl import import_utils

    is_installed = import_utils.is_vllm_available
    for name, module in list(sys.modules.items()):
        if not name.startswith("trl.") or name == "trl.import_utils":
            continue
        members = vars(module)
        if "is_vllm_available" in members and members["is_vllm_available"] is is_installed:
            members["is_vllm_available"] = _served_elsewhere(is_installed, name)
            # Online DPO keeps its settings in these even in server mode, and only reads them back.
            members.setdefault("SamplingParams", SimpleNamespace)
            members.setdefault("StructuredOutputsParams", SimpleNamespace)
        if "WeightTransferClient" in members:
            members["WeightTransferClient"] = AsyncWeightTransfer


def _served_elsewhere(is_installed: Callable[..., bool], module: str) -> Callable[..., bool]:
    """In server mode, TRL needs vLLM beside the trainer only for the sync that crosscard replaces.

    GRPO asks for a release with sampling masks before it has a client. A yes leaves that to the server, whose own
    setting it reads next.
    """
    granted = (None, _SAMPLING_MASKS) if module.endswith("grpo_trainer") else (None,)
    return lambda min_version=None: min_version in granted or is_installed(min_version)
