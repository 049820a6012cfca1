"""Keeps the weights of vLLM servers equal to a trainer's. Needs no vLLM where it runs."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations.vllm.calls import alongside, first_device
from crosscard.integrations.vllm.control import MAX_TIMEOUT, Connect, default_address
from crosscard.integrations.vllm.server import PauseMode, Server
from crosscard.sync.report import Report
from crosscard.sync.sender import Sender
from crosscard.sync.source import manifest_of

logger = logging.getLogger("crosscard")

_RESTORE_SECONDS = 2.0


class VLLMSync:
    """Syncs weights to one or more vLLM servers, none of which generates from a part of a version.

    `url`, `address` and `transport` default to CROSSCARD_SERVER_URL, CROSSCARD_ADDRESS and CROSSCARD_TRANSPORT.
    `pause` says what becomes of running requests: they finish (`wait`), end (`abort`), or go on under the new weights
    (`keep`). With None, the caller pauses the servers, clears their caches and resumes them.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        address: str | None = None,
        transport: str | None = None,
        delta: Literal["auto"] | bool = "auto",
        pause: PauseMode | None = "wait",
        timeout: float = 60,
        checksum: bool = True,
        token: str | None = None,
    ) -> None:
        if pause is not None and pause not in get_args(PauseMode):
            raise UsageError(f"pause is {pause!r}. Give 'wait', 'keep', 'abort' or None.")
        if not 0 < timeout <= MAX_TIMEOUT:
            raise UsageError(f"timeout is {timeout!r}. Give more than 0 and at most {MAX_TIMEOUT:g} seconds.")
        urls = server_urls(url)
        if not urls:
            raise UsageError("No server is named. Pass its URL, set CROSSCARD_SERVER_URL, or use `crosscard run`.")
        self._pause, self._timeout = pause, timeout
        self._address = os.fspath(address) if address else os.environ.get("CROSSCARD_ADDRESS")
        transport = transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
        self._make_sender: Any = partial(
            Sender, transport=transport, delta=delta, timeout=timeout, checksum=checksum, token=token
        )
        self._sender: Sender | None = None
        self._listening_at: str | None = None
        self._servers: list[Server] = []
        self._in_step = False
        for each in urls:
            self.add_server(each)

    def add_server(self, url: str) -> None:
        """Feed one more server from the next sync on."""
        server = Server(url, self._timeout)
        if any(server.url == other.url for other in self._servers):
            raise UsageError(f"The server {server.url} is named twice. Name each server once.")
        self._servers.append(server)
        self._in_step = False

    def wait_for_servers(self, timeout: float | None = None) -> None:
        """Wait until every server is up, and refuse one that cannot take a sync. Returns at once while connected."""
        if self._connected():
            return
        for server in self._servers:
            server.wait_until_healthy(self._timeout if timeout is None else timeout)
            server.inspect()
            if self._pause == "keep" and not server.status.scheduler_sleeps:
                raise UsageError(
                    f"pause='keep' needs vLLM 0.22 or later with the crosscard backend, and {server.url} is not that. "
                    "Use 'wait' or 'abort'."
                )

    def send(
        self,
        weights: torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        manifest: Sequence[Any] | None = None,
    ) -> Report:
        """Pause the servers, sync and verify `weights`, and resume them. An iterable needs a `manifest`.

        After a failure the servers are as they were, unless the error's `weights_touched` is set. Then they stay
        paused until a later `send` succeeds.
        """
        source = weights if isinstance(weights, torch.nn.Module | Mapping) else iter(weights)
        started = time.perf_counter()
        try:
            if isinstance(source, Iterator) and manifest is None:
                raise UsageError(
                    "An iterable of weights needs a manifest of (name, dtype, shape), from which the server works "
                    "out where they go. Pass one, or pass a Module or a mapping."
                )
            stages = {}
            if not self._connected():
                device, source = first_device(source)
                self._connect(manifest_of(source) if manifest is None else manifest, device)  # type: ignore[arg-type]
                stages["connect"] = time.perf_counter() - started
            report = self._update(source, manifest)
        except BaseException as error:
            self._in_step = False
            if self._sender is not None:
                self._sender.disconnect()
            if isinstance(source, Iterator) and isinstance(error, Exception):
                deque(source, maxlen=0)  # other ranks wait in the iterator's collectives
            raise
        return replace(report, seconds=time.perf_counter() - started, stages=stages | report.stages)

    def close(self) -> None:
        self._in_step = False
        if self._sender is not None:
            self._sender.close()
            self._sender = self._listening_at = None

    def __enter__(self) -> "VLLMSync":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connected(self) -> bool:
        return self._in_step and self._sender is not None and self._sender.connected >= self._sender.receivers

    def _connect(self, manifest: Sequence[Any], device: torch.device) -> None:
        """Bring in every worker and have it check `manifest`, all before any pause."""
        # A server that has just been lost is reported at once. The next call waits for it to come back.
        self.wait_for_servers(0 if self._in_step else None)
        address = self._address or self._default_address()
        if self._sender is None or address != self._listening_at:
            self.close()
            self._sender, self._listening_at = self._make_sender(address), address
        sender = self._sender
        sender.receivers = sum(server.workers for server in self._servers)
        calls = [
            partial(server.prepare, Connect(str(replica), self._timeout), MAX_TIMEOUT)
            for replica, server in enumerate(self._servers)
        ]
        alongside(sender, lambda: sender.prepare(manifest, device), calls, self._timeout)
        self._in_step = True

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

    def _update(self, weights: Any, manifest: Sequence[Any] | None) -> Report:
        sender = self._sender
        assert sender is not None
        started = time.perf_counter()
        running = [server for server in self._servers if self._pause and not server.is_paused()]
        paused_at = time.perf_counter()
        sending = False
        try:
            self._hold(running)
            held_at = time.perf_counter()
            for server in self._servers if self._pause else ():
                server.clear_caches()
            sending = True
            calls = [partial(server.update, MAX_TIMEOUT) for server in self._servers]
            report, replies = alongside(sender, lambda: sender.send(weights, manifest), calls, self._timeout)
        except BaseException as error:
            self._after_failure(error, running, sending)
            raise
        for server, statuses in zip(self._servers, replies, strict=True):
            # With its KV cache still asleep, a server is resumed by whoever wakes that.
            if self._pause and not (server.status.scheduler_sleeps and statuses[0].asleep):
                server.resume()
        ended = time.perf_counter()
        pausing = held_at - paused_at
        stages = report.stages | {"pause": pausing, "http": max(0.0, ended - started - pausing - report.seconds)}
        fallback = next((status.fallback for statuses in replies for status in statuses if status.fallback), None)
        return replace(
            report,
            stages=stages,
            pause_seconds=ended - paused_at if self._pause else None,
            dense_reason=fallback if fallback and report.mode == "dense" else report.dense_reason,
        )

    def _hold(self, running: list[Server]) -> None:
        if self._pause is None:
            return
        for server in self._servers:
            # A paused server may still be draining. But `wait` would also run the requests that it has kept.
            if server in running or server.is_fit_to_run():
                server.pause(self._pause)

    def _after_failure(self, error: BaseException, running: list[Server], sending: bool) -> None:
        """Resume the servers that were running, but only where no weight can have been written."""
        if not sending or not getattr(error, "weights_touched", True):
            for server in running:
                with suppress(CrosscardError):
                    if not sending or server.is_fit_to_run(_RESTORE_SECONDS):
                        server.resume(_RESTORE_SECONDS)
        elif self._pause:
            urls = ", ".join(server.url for server in self._servers)
            logger.error("The sync failed after its first write. %s stays paused until a sync succeeds.", urls)


def server_urls(url: str | Sequence[str] | None = None) -> list[str]:
    """The URLs in `url`, or else in CROSSCARD_SERVER_URL. Commas separate several."""
    if url is None:
        url = os.environ.get("CROSSCARD_SERVER_URL", "")
    return [each.strip() for each in (url.split(",") if isinstance(url, str) else url) if each.strip()]
