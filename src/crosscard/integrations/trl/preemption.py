"""A scheduler may end the servers with the trainer. Transformers saves only between steps, which would never come."""

import functools
import time
from typing import Any

from crosscard.errors import PeerLostError

_SIGNALLING_SECONDS = 1.0
"""How much later than its servers the trainer may be signalled."""


class Preempted(PeerLostError):
    """The trainer has been told to stop, so it waits for no server."""


class Unsaved(Preempted):
    """It has yet to write the checkpoint of `enable_jit_checkpoint`."""


def check(trainer: Any) -> None:
    """While the main process waits for a server."""
    if (manager := _manager(trainer)) is None:
        return
    told = f"The run was stopped at step {trainer.state.global_step}, and its server has gone. Resume from that step."
    if manager.is_checkpoint_requested:
        raise Unsaved(told)
    if trainer.control.should_training_stop and trainer.state.global_step < trainer.state.max_steps:
        raise Preempted(told)


def save_if_owed(trainer: Any, error: Exception) -> None:
    """On every rank."""
    if isinstance(error, Unsaved):
        _manager(trainer).execute_jit_checkpoint()


def save_on_failure(trainer: Any) -> None:
    """Transformers puts its checkpoint off for some seconds, in which a judge that has gone can end the training."""
    train, manager = trainer.train, _manager(trainer)
    if manager is None or trainer.accelerator.num_processes > 1:  # where one rank alone cannot save
        return

    @functools.wraps(train)
    def train_and_save(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except Preempted:
            raise
        except Exception:
            time.sleep(manager.kill_wait + _SIGNALLING_SECONDS)
            if manager.is_checkpoint_requested:
                manager.execute_jit_checkpoint()
            raise

    trainer.train = train_and_save


def _manager(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks if trainer else ()
    return next(filter(None, (getattr(each, "jit_manager", None) for each in callbacks)), None)
