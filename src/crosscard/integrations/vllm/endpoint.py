"""One vLLM worker's end of the sync."""

import inspect
import os
import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import msgspec
import torch
import vllm

from crosscard.errors import CrosscardError, PeerLostError, UsageError
from crosscard.integrations.vllm.control import CONTROL_VERSION, Connect, Status, default_address
from crosscard.integrations.vllm.loaders import loader_for
from crosscard.integrations.vllm.opt_in import uses_backend
from crosscard.integrations.vllm.target import ModelTarget, logger
from crosscard.sync.address import Address
from crosscard.sync.receiver import Receiver
from crosscard.text import printable


class Endpoint:
    def __init__(self, worker: Any) -> None:
        from vllm.v1.engine.core import EngineCore

        config, model, device = worker.vllm_config, worker.get_model(), torch.device(worker.model_runner.device)
        self.target = ModelTarget(model, device, loader_for(model, config, device))
        self._worker = worker
        self._is_backend = uses_backend(config)
        self._scheduler_sleeps = self._is_backend and "mode" in inspect.signature(EngineCore.sleep).parameters
        self._allowed = os.environ.get("CROSSCARD_ADDRESS")
        self._socket_name = f"vllm-{config.instance_id.partition('_dp')[0]}.sock"
        self._receiver: Receiver | None = None
        self._request: Connect | None = None

    @classmethod
    def of(cls, worker: Any) -> "Endpoint":
        if "_crosscard_endpoint" not in vars(worker):
            worker._crosscard_endpoint = cls(worker)
        endpoint: Endpoint = worker._crosscard_endpoint
        return endpoint

    def answer(self, action: Callable[[], None] | None = None) -> dict[str, Any]:
        """Run `action` and return this worker's status.

        Never raises: after one worker's exception, vLLM gives the other workers' replies to later calls.
        """
        failure = None
        try:
            # Some versions call with the card as the default device, where the receiver means the host.
            with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                if action is not None:
                    action()
        except Exception as error:
            failure = (type(error).__name__, str(error))
            outcome = "The weights were not touched."
            if self.target.torn:
                outcome = "The weights are incomplete, and the server must stay paused until a sync succeeds."
            unexpected = not isinstance(error, CrosscardError)
            logger.error("crosscard sync failed: %s %s", printable(str(error)), outcome, exc_info=unexpected)
        status = Status(
            control_version=CONTROL_VERSION,
            vllm_version=vllm.__version__,
            address=self._allowed or self._socket_name,
            address_is_default=not self._allowed,
            scheduler_sleeps=self._scheduler_sleeps,
            asleep=tuple(sorted(self.target.asleep)),
            torn=self.target.torn,
            fallback=self.target.fallback,
            error=failure,
        )
        return msgspec.structs.asdict(status)

    def prepare(self, fields: object) -> None:
        """Connect, and check the trainer's manifest. Writes nothing."""
        try:
            request = msgspec.convert(fields, Connect)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"Refused a request to connect: {error!s:.200}. Workers connect to their own CROSSCARD_ADDRESS alone."
            ) from None
        address = self._allowed or default_address(self._socket_name)
        _check_listening(address)
        self._close_update()
        if self._receiver is None or request != self._request:
            self.close()
            self.target.replica = request.replica
            self._receiver, self._request = Receiver(address, self.target, timeout=request.timeout), request
        self._use(self._receiver.prepare)

    def receive(self) -> None:
        if self._receiver is None:
            raise PeerLostError("The server's workers are not connected to a trainer. Sync again.")
        self._use(self._receiver.receive)
        self.target.torn = False

    def update(self) -> None:
        """Receive one version as a whole vLLM weight update, so that one request does the work of three."""
        self.target.check()
        self.start_update()
        try:
            self.receive()
        finally:
            self._close_update()

    def start_update(self) -> None:
        """Open a vLLM weight update, in place of any that a lost trainer left open."""
        start = getattr(self._worker, "start_weight_update", None)
        if self._is_backend and start is not None:
            self._close_update()
            # With its default, vLLM 0.22 would move the weights to the meta device.
            start(**{"is_checkpoint_format": False} if inspect.signature(start).parameters else {})

    def close(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
            self._receiver = None

    def _use(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException:
            self.close()  # so that the engine never waits for a trainer that has not just asked for it
            raise

    def _close_update(self) -> None:
        if self._is_backend and getattr(self._worker, "_weight_update_active", False):
            self._worker.finish_weight_update()


def _check_listening(address: str) -> None:
    """The engine stands still while a worker connects, so do not wait for a trainer that should be there already."""
    parsed = Address.parse(address, None)
    with socket.socket(parsed.family) as probe:
        probe.settimeout(3)
        try:
            probe.connect(parsed.target)
        except OSError as error:
            raise PeerLostError(
                f"The server's workers find no trainer at {address} ({error}). Set CROSSCARD_ADDRESS to the same "
                "place for both, and for a socket, run both as one user with its folder shared."
            ) from None
