"""Hooks into the base class of TRL's trainers."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from crosscard.errors import UsageError
from crosscard.integrations.patching import ALL_TRL, Patch
from crosscard.integrations.trl import api_key, devices, metrics, options, overlap, preemption, trainers
from crosscard.trainer.addresses import server_urls

TRAINER = Patch(
    "trl-trainer",
    "trl",
    ("trl.trainer.base_trainer",),
    "A trainer must take the launcher's server, keep off `DataParallel`, and log the sync's metrics.",
    ALL_TRL,
    "refuse",
)
WITHOUT_VLLM = Patch(
    "trl-without-vllm",
    "trl",
    ("trl.generation.vllm_generation",),
    "TRL's modules must do without vLLM beside them.",
    ALL_TRL,
    "report",
    needs=("is_vllm_available",),
)
_SAMPLING_MASKS = "0.28.0"


@TRAINER.wraps("_BaseTrainer.__init__")
def _construct(construct: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    from transformers import Trainer

    from crosscard.integrations.trl.callback import SyncCallback

    config = inspect.signature(Trainer.__init__).bind_partial(trainer, *args, **kwargs).arguments.get("args")
    if config is not None:
        _configure(config)
    _adapt_modules()
    construct(*args, **kwargs)
    if getattr(config, "use_vllm", hasattr(config, "weight_sync_steps")):
        trainers.known.add(trainer)
        trainer.add_callback(SyncCallback(trainer))
        if hasattr(trainer, "_generate_and_score_completions"):
            _log_versions(trainer)
        if options.overlap and not hasattr(config, "weight_sync_steps"):  # an asynchronous trainer overlaps by itself
            _overlap(trainer)
        preemption.save_on_failure(trainer)


@TRAINER.wraps("_BaseTrainer.log")
def _log(write_log: Callable[..., None], trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    logs.update(metrics.take())
    write_log(logs, *args, **kwargs)
    # An asynchronous trainer has no such connection, and its samples are off-policy by design.
    if connection := getattr(trainers.client_of(trainer), "_crosscard", None):
        connection.watch.logs(logs, trainer.args, trainer.model)


def _overlap(trainer: Any) -> None:
    overlap.correct_for_the_lag(trainer)
    train = trainer.train

    @functools.wraps(train)
    def train_overlapped(*args: Any, **kwargs: Any) -> Any:
        if why := overlap.obstacle(trainer):
            raise UsageError(why)
        trainer._crosscard_overlap = running = overlap.Overlap(trainer)
        with running.running():
            return train(*args, **kwargs)

    trainer.train = train_overlapped


def _log_versions(trainer: Any) -> None:
    """Give the table of completions a column for each sample's version."""
    generate = trainer._generate_and_score_completions

    def generate_and_score_completions(inputs: Any) -> Any:
        batch = generate(inputs)
        connection = getattr(trainers.client_of(trainer), "_crosscard", None)
        if connection and "extra" in getattr(trainer, "_logs", ()):
            samples = len(inputs) * trainer.accelerator.num_processes
            trainer._logs["extra"]["crosscard/version"].extend([connection.sampled] * samples)
        return batch

    trainer._generate_and_score_completions = generate_and_score_completions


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


@WITHOUT_VLLM.changes
def _adapt_modules(_: object = None) -> None:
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


def _served_elsewhere(is_installed: Callable[..., bool], module: str) -> Callable[..., bool]:
    """In server mode, TRL needs vLLM beside the trainer only for the sync that crosscard replaces.

    GRPO asks for a release with sampling masks before it has a client. A yes leaves that to the server, whose own
    setting it reads next.
    """
    granted = (None, _SAMPLING_MASKS) if module.endswith("grpo_trainer") else (None,)
    return lambda min_version=None: min_version in granted or is_installed(min_version)
