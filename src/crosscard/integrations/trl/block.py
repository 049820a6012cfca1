"""Turns tensors that are pushed one at a time into one version."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import torch

from crosscard.errors import PeerLostError
from crosscard.link.waiting import start_daemon
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report

Send = Callable[[Iterator[tuple[str, torch.Tensor]], list[TensorSpec]], Report]


class SpooledBlock:
    """The first block. A sync needs its manifest before its first tensor, so the tensors wait on disk."""

    def __init__(self, send: Send) -> None:
        self.manifest: list[TensorSpec] = []
        self._send = send
        self._folder = tempfile.TemporaryDirectory(prefix="crosscard-")
        self._devices: list[torch.device] = []

    def push(self, name: str, tensor: torch.Tensor) -> None:
        # A copy, as saving a view would save all of its storage.
        torch.save(tensor.detach().to("cpu", copy=True), self._path(len(self.manifest)))
        self.manifest.append(TensorSpec(name, tensor.dtype, tuple(tensor.shape)))
        self._devices.append(tensor.device)

    def finish(self) -> Report:
        with self._folder:
            tensors = (
                (spec.name, torch.load(self._path(index), map_location=device, weights_only=True))
                for index, (spec, device) in enumerate(zip(self.manifest, self._devices, strict=True))
            )
            return self._send(tensors, self.manifest)

    def abandon(self) -> None:
        self._folder.cleanup()

    def _path(self, index: int) -> Path:
        return Path(self._folder.name, str(index))


class StreamedBlock:
    """A later block. A thread sends, and `push` returns once its tensor has been consumed.

    The waits here have no deadline of their own: each ends when the sync does, and that has deadlines.
    """

    def __init__(self, send: Send, manifest: list[TensorSpec]) -> None:
        self.manifest = manifest
        self._pushed: queue.SimpleQueue[tuple[str, torch.Tensor] | Exception | None] = queue.SimpleQueue()
        self._consumed = threading.Semaphore(0)
        self._result: Future[Report] = Future()
        start_daemon(lambda: self._run(send), "crosscard-block")

    def push(self, name: str, tensor: torch.Tensor) -> None:
        if self._result.done():  # failed; `finish` raises, once the other ranks are through their collectives
            return
        if tensor.device.type != "cpu":  # the sending thread has a stream of its own
            torch.accelerator.current_stream(tensor.device).synchronize()
        self._pushed.put((name, tensor.detach()))
        self._consumed.acquire()

    def finish(self) -> Report:
        self._pushed.put(None)
        return self._result.result()

    def abandon(self) -> None:
        self._pushed.put(PeerLostError("The weight_update() block raised before its last tensor."))
        self._result.exception()

    def _run(self, send: Send) -> None:
        try:
            self._result.set_result(send(self._tensors(), self.manifest))
        except BaseException as error:
            self._result.set_exception(error)
        self._consumed.release()

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        while (item := self._pushed.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            self._consumed.release()
