"""The worker side of the weight-transfer backend `crosscard`. vLLM imports it only where that backend is chosen."""

from collections.abc import Callable
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.v1.worker.worker_base import WorkerWrapperBase

from crosscard.integrations.vllm.endpoint import Endpoint
from crosscard.integrations.vllm.extension import WorkerExtension
from crosscard.integrations.vllm.target import logger


class CrosscardEngine(WeightTransferEngine):  # type: ignore[misc]
    """No hook raises. A failure goes to the trainer over the sync's socket, and to the server's log."""

    supports_draft_weight_update = False
    endpoint: Endpoint | None = None

    def parse_init_info(self, init_dict: object) -> object:
        return init_dict

    def parse_update_info(self, update_dict: object) -> object:
        return update_dict

    def init_transfer_engine(self, init_info: object) -> None:
        self._call(lambda endpoint: endpoint.prepare(init_info))

    def start_weight_update(self) -> None:
        """Nothing moves until the trainer sends, so an update left open does no harm."""

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: object, load_weights: object = None) -> None:
        self._call(Endpoint.receive)

    def finish_weight_update(self) -> None:
        """Each version is complete, and verified, when `receive_weights` returns."""

    def shutdown(self) -> None:
        if self.endpoint is not None:
            self.endpoint.close()

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> None:
        """Abstract in vLLM 0.22. A sync needs a connection that lasts, which a static method cannot keep."""
        raise NotImplementedError("Use crosscard.VLLMSync to send weights to the crosscard backend.")

    def _call(self, action: Callable[[Endpoint], None]) -> None:
        if (endpoint := self.endpoint) is None:
            logger.error("crosscard sync failed: call /init_weight_transfer_engine first.")
        else:
            endpoint.answer(lambda: action(endpoint))


def _forward(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        worker = wrapper.worker
        if isinstance(worker.weight_transfer_engine, CrosscardEngine):
            worker.weight_transfer_engine.endpoint = Endpoint.of(worker)  # vLLM does not tell an engine its worker
        return method(worker, *args, **kwargs)

    return call


def _start_weight_update(worker: Any, *_: Any, **__: Any) -> None:
    Endpoint.of(worker).start_update()


WorkerWrapperBase.crosscard_status = _forward(WorkerExtension.crosscard_status)
WorkerWrapperBase.crosscard_prepare = _forward(WorkerExtension.crosscard_prepare)
WorkerWrapperBase.crosscard_update = _forward(WorkerExtension.crosscard_update)
WorkerWrapperBase.start_weight_update = _forward(_start_weight_update)
WorkerWrapperBase.init_weight_transfer_engine = _forward(
    lambda worker, init_info: worker.init_weight_transfer_engine(init_info)
)
