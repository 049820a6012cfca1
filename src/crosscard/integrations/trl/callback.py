"""Keeps the server with the trainer that runs, up to its last step."""

import logging
from typing import Any

from transformers import TrainerCallback

from crosscard.errors import CrosscardError, MismatchError
from crosscard.integrations.trl import metrics, options, trainers
from crosscard.integrations.trl.overlap import obstacle
from crosscard.integrations.trl.saving import SAVING, Saving

logger = logging.getLogger("crosscard")


class SyncCallback(TrainerCallback):
    """TRL syncs before it generates, and only if the step differs from the one that it last sent."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        metrics.take()  # an earlier run's
        self._outdate(trainers.known)
        trainer = self._trainer
        if trainer.is_world_process_zero() and not (hasattr(trainer, "_crosscard_overlap") or obstacle(trainer)):
            vars(trainer.vllm_generation)[SAVING] = Saving()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._outdate(each for each in trainers.known if each is not self._trainer)

    on_predict = on_evaluate

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        if overlap := getattr(trainer, "_crosscard_overlap", None):
            overlap.cancel()  # if training was stopped early
        if saving := vars(getattr(trainer, "vllm_generation", trainer)).pop(SAVING, None):
            logger.warning("%s", saving)
        try:
            self._send(args, state.global_step)
        except (CrosscardError, OSError) as error:
            if isinstance(error, MismatchError) and options.chosen["check"] == "raise":
                raise
            # A script saves its model after `train()`, and must get that far.
            logger.error("The last step did not reach the server. %s", error)
        finally:
            # This one too: its sync may have failed, and nothing keeps the server current.
            self._outdate(trainers.known)
            if connection := getattr(trainers.client_of(trainer), "_crosscard", None):
                connection.close()

    def _send(self, args: Any, step: int) -> None:
        trainer = self._trainer
        if hasattr(trainer, "_sync_weight"):  # an asynchronous trainer, which syncs after every so many steps
            if step % args.weight_sync_steps:
                trainer._sync_weight()
            return
        if send := trainers.sender_of(trainer):
            send()

    @staticmethod
    def _outdate(others: Any) -> None:
        for trainer in others:
            if hasattr(trainer, "_last_loaded_step"):
                trainer._last_loaded_step = -1
