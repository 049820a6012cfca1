"""The worker side of the weight-transfer backend `crosscard`. vLLM imports it only where that backend is chosen."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from crosscard.integrations.vllm.patches import backend_calls
from crosscard.integrations.vllm.target import logger
from crosscard.integrations.vllm.worker import VLLMReceiver
from crosscard.model.copies import Copies


class CrosscardEngine(WeightTransferEngine):  # type: ignore[misc]
    """vLLM's weight-transfer hooks. None raises: a failure goes to the trainer's socket and the server's log."""

    supports_draft_weight_update = False
    receiver: VLLMReceiver | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A vLLM that passes the model imports this module while it loads, which is too late for the patch `loaded`.
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.nn.Module):
                Copies.of(argument)

    def parse_init_info(self, init_dict: object) -> object:
        return init_dict

    def parse_update_info(self, update_dict: object) -> object:
        return update_dict

    def init_transfer_engine(self, init_info: object) -> None:
        self._call(lambda receiver: receiver.prepare(init_info))

    def start_weight_update(self) -> None:
        """Nothing moves until the trainer sends, so an update left open does no harm."""

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: object, load_weights: object = None) -> None:
        self._call(VLLMReceiver.receive)

    def finish_weight_update(self) -> None:
        """Each version is complete, and verified, when `receive_weights` returns."""

    def shutdown(self) -> None:
        if self.receiver is not None:
            self.receiver.close()

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> None:
        """Abstract in vLLM 0.22. A sync needs a connection that lasts, which a static method cannot keep."""
        raise NotImplementedError("Use crosscard.VLLMSync to send weights to the crosscard backend.")

    def _call(self, action: Callable[[VLLMReceiver], None]) -> None:
        if (receiver := self.receiver) is None:
            logger.error("crosscard sync failed: call /init_weight_transfer_engine first.")
        else:
            receiver.answer(lambda: action(receiver))


backend_calls.install()
