"""The worker side of the weight-transfer backend `crosscard`. vLLM imports it only where that backend is chosen."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from crosscard.errors import UsageError
from crosscard.integrations.vllm import extension  # noqa: F401 (which applies the worker's other patches)
from crosscard.integrations.vllm.patches import worker_calls
from crosscard.integrations.vllm.target import logger
from crosscard.integrations.vllm.worker import VLLMWorker
from crosscard.protocol import Dial, Prepare


class CrosscardEngine(WeightTransferEngine):  # type: ignore[misc]
    """vLLM's weight-transfer hooks, for a framework that drives them itself.

    None raises: a failure goes to the trainer's socket and the server's log.
    """

    supports_draft_weight_update = False
    worker: VLLMWorker | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A vLLM that passes the model imports this module while it loads, which is too late for the patch `loaded`.
        given = (*args, *kwargs.values())
        for model in (each for each in given if isinstance(each, torch.nn.Module)):
            worker_calls.note_loaded(model, next((each for each in given if isinstance(each, torch.device)), "cpu"))

    def parse_init_info(self, init_dict: object) -> object:
        return init_dict

    def parse_update_info(self, update_dict: object) -> object:
        return update_dict

    def init_transfer_engine(self, init_info: object) -> None:
        self._call(lambda worker: worker.connect(_dial(init_info), stages=False))

    def start_weight_update(self) -> None:
        """Nothing moves until the trainer sends, so an update left open does no harm."""

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: object, load_weights: object = None) -> None:
        self._call(VLLMWorker.receive)

    def finish_weight_update(self) -> None:
        """Each version is complete, and verified, when `receive_weights` returns."""

    def shutdown(self) -> None:
        if self.worker is not None:
            self.worker.close()

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> None:
        """Abstract in vLLM 0.22. A sync needs a connection that lasts, which a static method cannot keep."""
        raise NotImplementedError("Use crosscard.VLLMSync to send weights to the crosscard backend.")

    def _call(self, action: Callable[[VLLMWorker], None]) -> None:
        if (worker := self.worker) is None:
            logger.error("crosscard sync failed: call /init_weight_transfer_engine first.")
        else:
            worker.attempt(lambda: action(worker))


def _dial(init_info: object) -> Dial:
    if not (address := os.environ.get("CROSSCARD_ADDRESS")):
        raise UsageError("vLLM's trainer engines need CROSSCARD_ADDRESS, for the server and the trainer. Set it.")
    try:
        return Dial(msgspec.convert(init_info, Prepare), address, None)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"Refused a request to connect: {error!s:.200}. Workers connect to their own CROSSCARD_ADDRESS alone."
        ) from None


worker_calls.BACKEND_CALLS.apply()
