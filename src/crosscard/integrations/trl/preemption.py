"""A scheduler may end the servers, or a judge, with the trainer. Transformers saves only in a step that goes on."""

import functools
import time
from datetime import timedelta
from typing import Any

from torch.distributed import distributed_c10d

from crosscard.errors import PeerLostError

_SIGNALLING_SECONDS = 1.0
"""How much later than the others the trainer may be signalled."""
_GATHERING_SECONDS = 10.0
"""How much later than one rank the rest may fail. torchrun kills them 30 s after its own signal."""


def check(trainer: Any) -> None:
    """While the main process waits for a server: a trainer that has been told to stop waits no more."""
    if (manager := _manager(trainer)) is None:
        return
    step = trainer.state.global_step
    if manager.is_checkpoint_requested or (trainer.control.should_training_stop and step < trainer.state.max_steps):
        raise PeerLostError(f"The run was stopped at step {step}, and its server has gone. Resume from that step.")


def save_on_failure(trainer: Any) -> None:
    """Have `train` write the checkpoint of `enable_jit_checkpoint` even if it fails."""
    train, manager = trainer.train, _manager(trainer)
    if manager is None:
        return

    @functools.wraps(train)
    def train_and_save(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except Exception:
            if not manager.is_checkpoint_requested:  # which Transformers puts off after the signal
                time.sleep(manager.kill_wait + _SIGNALLING_SECONDS)
            if manager.is_checkpoint_requested and _all_ranks_come(trainer):
                manager.execute_jit_checkpoint()
            raise

    trainer.train = train_and_save


def _all_ranks_come(trainer: Any) -> bool:
    """They meet in the store. A rank that has not failed is in a collective, which would pair with any of ours."""
    ranks = trainer.accelerator
    if ranks.num_processes == 1:
        return True
    keys = [f"crosscard-saves-{trainer.state.global_step}-{rank}" for rank in range(ranks.num_processes)]
    try:
        store = distributed_c10d._get_default_store()
        store.set(keys[ranks.process_index], "")
        store.wait(keys, timedelta(seconds=_GATHERING_SECONDS))
    except RuntimeError:
        return False
    return True


def _manager(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks if trainer else ()
    return next(filter(None, (getattr(each, "jit_manager", None) for each in callbacks)), None)
