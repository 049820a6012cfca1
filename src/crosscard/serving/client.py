"""Keeps the weights of inference servers equal to a trainer's, through their `ServerControl`."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast, get_args

import torch

from crosscard.errors import CrosscardError, DeadlineError, UsageError
from crosscard.serving.addresses import default_address, server_urls
from crosscard.serving.calls import run_with_requests
from crosscard.serving.control import MAX_TIMEOUT, Connect, PauseMode, ServerControl
from crosscard.serving.policy.guard import CheckMode, PolicyGuard
from crosscard.serving.policy.names import Rename
from crosscard.sync.control.waiting import GRACE
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report
from crosscard.sync.sender import Manifest, Sender
from crosscard.sync.sender.sharded import is_other_rank
from crosscard.sync.sender.source import Source, Weights, on_every_rank
from crosscard.sync.weights import Survey

logger = logging.getLogger("crosscard")

_RESTORE_SECONDS = GRACE + 2  # a worker that finds its sender gone waits that long for another
_OVERDUE_SECONDS = 1.0

Control = TypeVar("Control", bound=ServerControl)
Sync = TypeVar("Sync", bound="ServerSync[Any]")


class ServerSync(ABC, Generic[Control]):
    """Syncs weights to one or more servers, none of which generates from a part of a version.

    A subclass gives `_control` for its kind of server. `crosscard.VLLMSync` is one, and describes the arguments.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        address: str | os.PathLike[str] | None = None,
        transport: str | None = None,
        delta: Literal["auto"] | bool = "auto",
        pause: PauseMode | None = "wait",
        timeout: float = 60,
        checksum: bool = True,
        token: str | None = None,
        exclude: str | Iterable[str] | None = None,
        rename: Rename | None = None,
        check: CheckMode = "warn",
    ) -> None:
        if pause is not None and pause not in get_args(PauseMode):
            raise UsageError(f"pause is {pause!r}. Give 'wait', 'keep', 'abort' or None.")
        if not 0 < timeout <= MAX_TIMEOUT:
            raise UsageError(f"timeout is {timeout!r}. Give more than 0 and at most {MAX_TIMEOUT:g} seconds.")
        urls = server_urls(url)
        if not urls:
            raise UsageError("No server is named. Pass its URL, set CROSSCARD_SERVER_URL, or use `crosscard run`.")
        self._pause, self._timeout = pause, timeout
        self._policy = PolicyGuard(exclude, rename, check)
        self._address = os.fspath(address) if address else os.environ.get("CROSSCARD_ADDRESS")
        transport = transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
        self._make_sender = partial(
            Sender, transport=cast(Any, transport), delta=delta, timeout=timeout, checksum=checksum, token=token
        )
        self._sender: Sender | None = None
        self._listening_at: str | None = None
        self._servers: list[Control] = []
        self._survey: Survey | None = None
        self._prepared = False
        self._version = 0
        for each in urls:
            self.add_server(each)

    def add_server(self, url: str) -> None:
        """Feed one more server from the next sync on."""
        for each in server_urls(url):
            if any(each == server.url for server in self._servers):
                raise UsageError(f"The server {each} is named twice. Name each server once.")
            self._servers.append(self._control(each, self._timeout))
        self._prepared = False

    def wait_for_servers(self, timeout: float | None = None) -> None:
        """Wait until every server is up, and refuse one that cannot take a sync. Returns at once while connected."""
        if self._connected():
            return
        for server in self._servers:
            server.wait_until_healthy(self._timeout if timeout is None else timeout)
            server.inspect(self._pause)

    def send(self, weights: Weights, manifest: Manifest | None = None) -> Report:
        """Pause the servers, sync and verify `weights`, and resume them. An iterable needs a `manifest`.

        After a failure the servers are as they were, unless the error's `weights_touched` is set. Then they stay
        paused until a later `send` succeeds. Sharded (FSDP2) weights are sent by calling this on every rank.
        """
        started = time.perf_counter()
        with self._policy.watching(weights, self._servers):
            source = Source(self._policy.names.weights(weights))
            return on_every_rank(source, partial(self._send, source, manifest, started))

    def check(self, model: torch.nn.Module) -> float:
        """The mean gap between a server's log-probabilities and `model`'s, for the server where it is widest.

        `model` is left as it was. If it is sharded, call this on every rank.
        """
        return self._policy.gap(model, self._servers, self.wait_for_servers)

    def close(self) -> None:
        """Let go of the servers, the address and the snapshot. A later `send` starts afresh."""
        self._prepared = False
        if self._sender is not None:
            self._sender.close()
            self._sender = self._listening_at = None

    def __enter__(self: Sync) -> Sync:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _control(self, url: str, timeout: float) -> Control:
        """The control of the server at `url`. Making it sends no request."""

    def _connected(self) -> bool:
        return self._prepared and self._sender is not None and self._sender.connected >= self._sender.receivers

    def _send(self, source: Source, manifest: Manifest | None, started: float) -> Report | None:
        source.inspect(self._survey, look_ahead=self._sender is None and is_other_rank())
        if source.only_gathers:
            return None
        self._survey = source.survey
        if source.survey:
            specs = source.survey.manifest
        elif manifest is None:
            raise UsageError(
                "An iterable of weights needs a manifest of (name, dtype, shape), from which the server works out "
                "where they go. Pass one, or pass a Module or a mapping."
            )
        else:
            specs = self._policy.names.manifest(manifest)
        try:
            sender = self._sender if self._sender and self._connected() else self._connect(source, specs)
            connecting = time.perf_counter() - started
            report = self._update(sender, *self._policy.narrow(source, specs))
        except BaseException:
            self.close()
            raise
        self._version += 1
        stages = report.stages | {"connect": connecting + report.stages.get("connect", 0.0)}
        return replace(report, version=self._version, seconds=time.perf_counter() - started, stages=stages)

    def _connect(self, source: Source, specs: list[TensorSpec]) -> Sender:
        """Bring in every worker and have it check the manifest, all before any pause."""
        # A server that has just been lost is reported at once. The next call waits for it to come back.
        self.wait_for_servers(0 if self._prepared else None)
        address = self._address or self._default_address()
        if self._sender is None or address != self._listening_at:
            self.close()
            self._sender, self._listening_at = self._make_sender(address), address
        sender = self._sender
        sender.disconnect()  # every worker is about to be asked to connect
        sender.receivers = sum(server.workers for server in self._servers)
        calls = [
            partial(server.prepare, Connect(str(replica), self._timeout), MAX_TIMEOUT)
            for replica, server in enumerate(self._servers)
        ]
        _, served = run_with_requests(sender, partial(sender.prepare, specs, source.device), calls, self._timeout)
        wanted = self._policy.connect(dict(zip((server.url for server in self._servers), served, strict=True)), specs)
        if wanted != specs:
            run_with_requests(sender, partial(sender.prepare, wanted, source.device), calls, self._timeout)
        self._prepared = True
        return sender

    def _default_address(self) -> str:
        server, *others = self._servers
        if others:
            raise UsageError("Several servers need one address. Set CROSSCARD_ADDRESS for the trainer and for each.")
        if not server.status.address_is_default:
            raise UsageError(
                f"The server at {server.url} connects to {server.status.address!r} alone. Set CROSSCARD_ADDRESS to "
                "that for the trainer too."
            )
        return default_address(server.status.address)

    def _update(self, sender: Sender, source: Source, manifest: Manifest) -> Report:
        started = time.perf_counter()
        running = [server for server in self._servers if self._pause and not server.is_paused()]
        paused_at = time.perf_counter()
        sent: list[Report] = []
        try:
            self._pause_all(running)
            drained_at = time.perf_counter()
            for server in self._servers if self._pause else ():
                server.clear_caches()
            calls = [partial(server.update, MAX_TIMEOUT) for server in self._servers]
            _, replies = run_with_requests(
                sender, lambda: sent.append(sender.send_source(source, manifest)), calls, self._timeout
            )
            for server in self._servers if self._pause else ():
                if server.is_resumable():
                    server.resume()
        except BaseException as error:
            self.close()
            if sent:
                vars(error)["weights_touched"] = True
            self._after_failure(error, running)
            raise
        (report,) = sent
        ended = time.perf_counter()
        pausing = drained_at - paused_at
        stages = report.stages | {"pause": pausing, "http": max(0.0, ended - started - pausing - report.seconds)}
        fallback = next((status.fallback for statuses in replies for status in statuses if status.fallback), None)
        return replace(
            report,
            stages=stages,
            pause_seconds=ended - paused_at if self._pause else None,
            dense_reason=fallback if fallback and report.mode == "dense" else report.dense_reason,
        )

    def _pause_all(self, running: list[Control]) -> None:
        if self._pause is None:
            return
        for server in self._servers:
            # A paused server may still be draining. But `wait` would also run the requests that it has kept.
            if server in running or server.is_fit_to_run():
                server.pause(self._pause)

    def _after_failure(self, error: BaseException, running: list[Control]) -> None:
        """Resume the servers that were running, but only where no weight can have been written."""
        if not getattr(error, "weights_touched", False):
            # Past a deadline, hardly wait for the answer: a frozen server acts on the request once it thaws.
            seconds = _OVERDUE_SECONDS if isinstance(error, DeadlineError) else _RESTORE_SECONDS
            for server in running:
                with suppress(CrosscardError):
                    server.resume(seconds)
        elif self._pause:
            urls = ", ".join(server.url for server in self._servers)
            logger.error("The sync failed after its first write. Left paused until a sync succeeds: %s", urls)
