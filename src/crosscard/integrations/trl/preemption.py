"""A scheduler may end the servers with the trainer. Transformers saves only between steps, which would never come."""

from typing import Any

from crosscard.errors import PeerLostError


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


def _manager(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks if trainer else ()
    return next(filter(None, (getattr(each, "jit_manager", None) for each in callbacks)), None)
