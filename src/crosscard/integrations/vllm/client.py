"""Keeps the weights of vLLM servers equal to a trainer's. Needs no vLLM where it runs."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast, get_args

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations.vllm.calls import alongside
from crosscard.integrations.vllm.control import MAX_TIMEOUT, Connect, default_address
from crosscard.integrations.vllm.server import PauseMode, Server, server_urls
from crosscard.integrations.vllm.weights import Outgoing
from crosscard.sync import sharded
from crosscard.sync.report import Report
from crosscard.sync.sender import Manifest, Sender
from crosscard.sync.source import Weights
from crosscard.sync.waiting import GRACE

logger = logging.getLogger("crosscard")

_RESTORE_SECONDS = GRACE + 2  # a worker that finds its sender gone waits that long for another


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
        address: str | os.PathLike[str] | None = None,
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
        self._make_sender = partial(
            Sender, transport=cast(Any, transport), delta=delta, timeout=timeout, checksum=checksum, token=token
        )
        self._sender: Sender | None = None
        self._listening_at: str | None = None
        self._servers: list[Server] = []
        self._in_step = False
        self._version = 0
        for each in urls:
            self.add_server(each)

    def add_server(self, url: str) -> None:
        """Feed one more server from the next sync on."""
        for each in server_urls(url):
            if any(each == server.url for server in self._servers):
                raise UsageError(f"The server {each} is named twice. Name each server once.")
            self._servers.append(Server(each, self._timeout))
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

    def send(self, weights: Weights, manifest: Manifest | None = None) -> Report:
        """Pause the servers, sync and verify `weights`, and resume them. An iterable needs a `manifest`.

        After a failure the servers are as they were, unless the error's `weights_touched` is set. Then they stay
        paused until a later `send` succeeds. Sharded (FSDP2) weights are sent by calling this on every rank.
        """
        started = time.perf_counter()
        outgoing = Outgoing(weights, manifest)
        if outgoing.sharded and sharded.is_follower():
            outgoing.drain()
            return sharded.follow(outgoing.device)
        try:
            if outgoing.sharded or (manifest is None and isinstance(outgoing.weights, Iterator)):
                outgoing.manifest = outgoing.describe()
            sender = self._sender if self._sender and self._connected() else self._connect(outgoing)
            connecting = time.perf_counter() - started
            report = self._update(sender, outgoing)
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                with suppress(Exception):  # the first failure is the one to report
                    outgoing.drain()
                    if outgoing.sharded and not outgoing.broken:
                        sharded.announce(error, outgoing.device)
            raise
        self._version += 1
        stages = report.stages | {"connect": connecting + report.stages.get("connect", 0.0)}
        report = replace(report, version=self._version, seconds=time.perf_counter() - started, stages=stages)
        if outgoing.sharded:
            sharded.announce(report, outgoing.device)
        return report

    def close(self) -> None:
        """Let go of the servers, the address and the snapshot. A later `send` starts afresh."""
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

    def _connect(self, outgoing: Outgoing) -> Sender:
        """Bring in every worker and have it check the manifest, all before any pause."""
        manifest = outgoing.describe()
        # A server that has just been lost is reported at once. The next call waits for it to come back.
        self.wait_for_servers(0 if self._in_step else None)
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
        alongside(sender, lambda: sender.prepare(manifest, outgoing.device), calls, self._timeout)
        self._in_step = True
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

    def _update(self, sender: Sender, outgoing: Outgoing) -> Report:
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
            send = partial(sender.send, outgoing.weights, outgoing.manifest)
            report, replies = alongside(sender, send, calls, self._timeout)
        except BaseException as error:
            self.close()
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
        if not sending or not getattr(error, "weights_touched", False):
            for server in running:
                with suppress(CrosscardError):
                    if not sending or server.is_fit_to_run(_RESTORE_SECONDS):
                        server.resume(_RESTORE_SECONDS)
        elif self._pause:
            urls = ", ".join(server.url for server in self._servers)
            logger.error("The sync failed after its first write. Left paused until a sync succeeds: %s", urls)
