"""The trainer side of the backend `crosscard`, for frameworks built on vLLM's `WeightTransferTrainerFactory`.

As with vLLM's own trainer engines, the framework pauses the server, clears its caches and resumes it.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, UsageError
from crosscard.integrations.vllm import BACKEND, register_backend
from crosscard.link.waiting import in_background
from crosscard.protocol import Prepare
from crosscard.sync.report import Report
from crosscard.sync.sender import Manifest, Sender
from crosscard.sync.sender.source import Source

T = TypeVar("T")

_PREPARE_SECONDS = 30  # what the sender may still need once the workers are done, as when it compiles its kernels


@dataclass
class CrosscardTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """Chooses the crosscard trainer engine, and holds its settings."""

    backend: ClassVar[str] = BACKEND

    workers: int = 1
    """How many workers the client reaches: what `/get_world_size` says."""
    address: str | None = None
    transport: str | None = None
    delta: Literal["auto"] | bool = "auto"
    timeout: float = 60


class CrosscardTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Sends a framework's weights through its own vLLM client."""

    init_info_cls = CrosscardTrainerInitInfo

    report: Report | None = None
    """The last sync's report, on rank 0."""
    _info: CrosscardTrainerInitInfo
    _address: str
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
        engine._address = address
        return engine

    def send_weights(self) -> None:
        # vLLM 0.35 made `metadata` a property, and moved iteration to `iter_full`.
        metadata = self.source.metadata() if callable(self.source.metadata) else self.source.metadata
        source = Source(self.source.iter_full() if hasattr(self.source, "iter_full") else iter(self.source))
        try:
            if self.is_sender:
                self._send(source, [(meta.name, meta.dtype, meta.shape) for meta in metadata])
        except BaseException:
            self.shutdown()
            raise
        finally:
            source.drain()

    def shutdown(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None

    def _send(self, source: Source, manifest: Manifest) -> None:
        source.inspect(None, look_ahead=False)
        info = self._info
        transport: Any = info.transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
        sender = self._sender = self._sender or Sender(self._address, info.workers, transport, info.delta, info.timeout)
        if sender.connected < info.workers:
            self._connect(sender, source, manifest)
        self.client.start_weight_update()
        send = partial(sender.send_source, source, manifest)
        self.report = _beside(sender, send, partial(self.client.update_weights, {}), info.timeout)
        self.client.finish_weight_update()

    def _connect(self, sender: Sender, source: Source, manifest: Manifest) -> None:
        prepared = threading.Event()
        sender.disconnect()  # every worker is about to be asked to connect

        def prepare() -> None:
            sender.prepare(manifest, source.device)
            prepared.set()

        def call_workers() -> None:
            self.client.init_weight_transfer_engine(msgspec.to_builtins(Prepare(timeout=self._info.timeout)))
            # That call carries no reply from the workers, but by its end they have either connected or given up.
            if not prepared.wait(_PREPARE_SECONDS):
                raise PeerLostError(
                    f"Fewer than {self._info.workers} workers connected to {self._address}. Check `workers` and the "
                    "server's CROSSCARD_ADDRESS, and see its log."
                )

        _beside(sender, prepare, call_workers, self._info.timeout)


def _beside(sender: Sender, local: Callable[[], T], request: Callable[[], object], timeout: float) -> T:
    """Run `local` while `request` makes the workers do their half. Its failure ends the wait for them."""
    answered = in_background(request)

    def watch() -> None:
        if answered.done() and (error := answered.exception()):
            raise error if isinstance(error, CrosscardError) else PeerLostError(f"The server failed: {error}")

    with sender.watching(watch):
        result = local()
    if wait([answered], timeout).not_done:
        raise DeadlineError(f"The server's workers finished, but it did not answer within {timeout:g} s. See its log.")
    answered.result()
    return result


register_backend()  # a trainer loads no vLLM plugins
