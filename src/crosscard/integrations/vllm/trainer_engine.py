"""The trainer side of the backend `crosscard`, for frameworks built on vLLM's `WeightTransferTrainerFactory`.

As with vLLM's own trainer engines, the framework pauses the server, clears its caches and resumes it.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
import torch
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine

from crosscard.errors import PeerLostError, UsageError
from crosscard.integrations.vllm import BACKEND, register_backend
from crosscard.integrations.vllm.calls import alongside, first_device
from crosscard.integrations.vllm.control import Connect
from crosscard.sync.report import Report
from crosscard.sync.sender import Sender


@dataclass
class CrosscardTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    backend: ClassVar[str] = BACKEND

    workers: int = 1
    """How many workers the client reaches: what `/get_world_size` says."""
    address: str | None = None
    transport: str | None = None
    delta: Literal["auto"] | bool = "auto"
    timeout: float = 60


class CrosscardTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = CrosscardTrainerInitInfo

    report: Report | None = None
    """The last sync's report, on rank 0."""
    _info: CrosscardTrainerInitInfo
    _sender: Sender | None = None

    @classmethod
    def trainer_init(
        cls, init_info: CrosscardTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "CrosscardTrainerEngine":
        address = init_info.address or os.environ.get("CROSSCARD_ADDRESS")
        if source is None or not address:
            raise UsageError(
                "The crosscard trainer engine needs a `source` of weights, and the server's CROSSCARD_ADDRESS as "
                "`address` or in its own environment."
            )
        engine = cls(client=client, source=source, is_sender=init_info.is_sender)
        engine._info = init_info
        if init_info.is_sender:
            transport: Any = init_info.transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
            engine._sender = Sender(
                address, init_info.workers, transport=transport, delta=init_info.delta, timeout=init_info.timeout
            )
        return engine

    def send_weights(self) -> None:
        # vLLM 0.35 made `metadata` a property, and moved iteration to `iter_full`.
        metadata = self.source.metadata() if callable(self.source.metadata) else self.source.metadata
        stream = self.source.iter_full() if hasattr(self.source, "iter_full") else iter(self.source)
        try:
            if self._sender is not None:
                self._send(self._sender, stream, [(meta.name, meta.dtype, meta.shape) for meta in metadata])
        finally:
            deque(stream, maxlen=0)  # every rank takes part in the source's collectives

    def shutdown(self) -> None:
        if self._sender is not None:
            self._sender.close()

    def _send(self, sender: Sender, stream: Iterator[tuple[str, torch.Tensor]], manifest: list[Any]) -> None:
        timeout = self._info.timeout
        weights: Any = stream
        if sender.connected < self._info.workers:
            device, weights = first_device(stream)
            alongside(sender, lambda: sender.prepare(manifest, device), [lambda: self._connect(sender)], timeout)
        self.client.start_weight_update()
        update = [lambda: self.client.update_weights({})]
        self.report, _ = alongside(sender, lambda: sender.send(weights, manifest), update, timeout)
        self.client.finish_weight_update()

    def _connect(self, sender: Sender) -> None:
        self.client.init_weight_transfer_engine(msgspec.structs.asdict(Connect(timeout=self._info.timeout)))
        # This route carries no reply from the workers, and by now they have connected or given up.
        deadline = time.monotonic() + 3
        while sender.connected < self._info.workers:
            if time.monotonic() > deadline:
                raise PeerLostError(
                    f"Fewer than {self._info.workers} workers connected. Check `workers` and CROSSCARD_ADDRESS, and "
                    "see the server's log."
                )
            time.sleep(0.01)


register_backend()  # a trainer loads no vLLM plugins
