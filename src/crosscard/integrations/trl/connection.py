"""One trainer's connection to its servers."""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch

from crosscard.errors import CrosscardError, PeerLostError, UsageError
from crosscard.integrations.trl import metrics, options, preemption, trainers
from crosscard.integrations.trl.block import SpooledBlock, StreamedBlock
from crosscard.integrations.trl.watch import Watch
from crosscard.integrations.vllm.client import VLLMSync
from crosscard.protocol import MAX_TIMEOUT, PauseMode
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report
from crosscard.sync.sender.source import Weights
from crosscard.trainer.addresses import server_urls

logger = logging.getLogger("crosscard")

LEAST_TIMEOUT = 60.0
_RESTART_SECONDS = 3600.0
"""`crosscard run` starts a dead server again, and ends the run if that fails."""
_LOOK_SECONDS = 1.0
_open: WeakSet[VLLMSync] = WeakSet()


class ServerConnection:
    """`client` is the object through which a trainer uses it."""

    def __init__(self, url: str, timeout: float, pause: PauseMode, client: Any = None) -> None:
        own, named = server_urls(url), server_urls()
        self.timeout = min(max(timeout, LEAST_TIMEOUT), MAX_TIMEOUT)
        self.sync = VLLMSync(named if own[0] in named else own, pause=pause, timeout=self.timeout, **options.chosen)
        self.watch = Watch(self.sync.policy, self.sync.complain)
        self.sampled: int | None = None
        """The version of the last samples, by their stamps."""
        self._client = client
        self._block: SpooledBlock | StreamedBlock | None = None
        self._block_manifest: list[TensorSpec] | None = None
        self.sync.wait_for_servers()
        self.release = self.sync.servers[0].status.release
        """vLLM's."""
        _open.add(self.sync)

    @property
    def expected(self) -> int | None:
        """The version that a request made now must be answered from."""
        return self.sync.version.number if self.sync.version else None

    def wait_for_servers(self, lost: bool = False) -> None:
        """A server that is restarting need not end the run. One that was `lost` may still have its engine connected."""

        def look() -> None:
            if lost:
                self.sync.servers[0].wait_until_up(_LOOK_SECONDS)
            self.sync.wait_for_servers(_LOOK_SECONDS)

        deadline = time.monotonic() + max(self.timeout, _RESTART_SECONDS * ("CROSSCARD_RUN_ID" in os.environ))
        while time.monotonic() < deadline:
            with suppress(PeerLostError):
                return look()
            preemption.check(trainers.owner_of(self._client))
            time.sleep(_LOOK_SECONDS / 4)
        return look()

    def send(self, weights: Weights, manifest: Sequence[Any] | None = None) -> Report:
        """Send TRL's stream, or the PEFT model or the parameters that this rank holds whole."""
        sync, trainer = self.sync, trainers.owner_of(self._client)
        stream = not isinstance(weights, torch.nn.Module)
        try:
            if stream and options.chosen["lora"] == "adapter" and trainer and hasattr(trainer.model, "peft_config"):
                raise UsageError(
                    "lora is 'adapter', but TRL merges this trainer's adapter itself, as it does under FSDP and "
                    "ZeRO-3, and in Online DPO. Pass lora='auto' to enable_trl."
                )
            self.wait_for_servers()
        except CrosscardError:
            if not isinstance(weights, torch.nn.Module):
                deque(weights, maxlen=0)  # other ranks wait in the iterator's collectives
            raise
        version = None
        if trainer:
            version = trainer.state.global_step + 1
            sync.renumber()  # TRL may send one step twice, or train again from the start
            sync.policy.model, sync.policy.scores = trainer.model, trainers.runs_alone(trainer)
        report = sync.send(weights, manifest, version=version)
        metrics.record(report)
        self.watch.report(report)
        return report

    def update(self, weights: Iterable[tuple[str, torch.Tensor]], manifest: Sequence[Any]) -> None:
        if self._block is None:
            self.send(weights, manifest)
        else:
            for name, tensor in weights:
                self._block.push(name, tensor)

    @contextmanager
    def block(self) -> Iterator[None]:
        if self._block is not None:
            raise UsageError("weight_update() blocks cannot be nested. Send each version in one block.")
        manifest, self._block_manifest = self._block_manifest, None
        block = self._block = SpooledBlock(self.send) if manifest is None else StreamedBlock(self.send, manifest)
        try:
            yield
        except BaseException:
            block.abandon()
            raise
        finally:
            self._block = None
        block.finish()
        self._block_manifest = block.manifest

    def close(self) -> None:
        """Let go of the address and the snapshot until the next sync, which is dense."""
        self.sync.close()


class Behind(PeerLostError):
    """A server did not answer from the version that was last sent."""


@atexit.register
def _close_all() -> None:
    for sync in list(_open):
        sync.close()


def connection_of(client: Any) -> ServerConnection:
    connection: ServerConnection | None = client._crosscard
    if connection is None:
        raise UsageError("This VLLMClient has no connection for weights. Call its init_communicator() first.")
    return connection
