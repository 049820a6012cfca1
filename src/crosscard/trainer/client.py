"""Keeps the weights of inference servers equal to a trainer's, through their `ServerControl`."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast, get_args

import torch

from crosscard.errors import DeadlineError, PeerLostError, UsageError
from crosscard.link.address import default_address
from crosscard.policy.adapter import WHOLE_ADAPTER, AdapterTensors, LoraMode, checked_mode
from crosscard.protocol import MAX_TIMEOUT, Connect, PauseMode
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report
from crosscard.sync.sender import Manifest, Sender
from crosscard.sync.sender.handle import Finish, Handle, send_in_background, send_now
from crosscard.sync.sender.sharded import is_other_rank
from crosscard.sync.sender.source import Source, Weights
from crosscard.sync.sender.versions import next_version
from crosscard.sync.weights import Survey
from crosscard.trainer import keys
from crosscard.trainer.addresses import server_urls
from crosscard.trainer.calls import run_with_requests
from crosscard.trainer.guard import CheckMode, PolicyGuard
from crosscard.trainer.names import Rename
from crosscard.trainer.replicas import Control, Replicas
from crosscard.trainer.rollout import ServerRollout

logger = logging.getLogger("crosscard")

Sync = TypeVar("Sync", bound="ServerSync[Any]")


class ServerSync(ABC, Generic[Control]):
    """Syncs weights to one or more servers, none of which generates from a part of a version.

    A subclass gives `_control` for its kind of server. `crosscard.VLLMSync` is one, and describes the arguments.
    """

    _key_variable = "VLLM_API_KEY"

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
        check: CheckMode = "raise",
        min_servers: int | None = None,
        api_key: str | None = None,
        lora: LoraMode = "auto",
    ) -> None:
        if pause is not None and pause not in get_args(PauseMode):
            raise UsageError(f"pause is {pause!r}. Give 'wait', 'keep', 'continue', 'abort' or None.")
        if not 0 < timeout <= MAX_TIMEOUT:
            raise UsageError(f"timeout is {timeout!r}. Give more than 0 and at most {MAX_TIMEOUT:g} seconds.")
        urls = server_urls(url)
        if not urls:
            raise UsageError("No server is named. Pass its URL, set CROSSCARD_SERVER_URL, or use `crosscard run`.")
        self._pause, self._timeout, self._lora = pause, timeout, checked_mode(lora)
        self._api_key = keys.api_key(api_key, self._key_variable)
        self._policy = PolicyGuard(exclude, rename, check)
        self._address = os.fspath(address) if address else os.environ.get("CROSSCARD_ADDRESS")
        transport = transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
        self._make_sender = partial(
            Sender, transport=cast(Any, transport), delta=delta, timeout=timeout, checksum=checksum, token=token
        )
        self._sender: Sender | None = None
        self._listening_at: str | None = None
        self._replicas: Replicas[Control] = Replicas(min_servers, pause, timeout)
        self._survey: Survey | None = None
        self._prepared = False
        self._agreed: list[TensorSpec] = []
        self._reached: list[Control] = []
        """The servers that hold the last version."""
        self._version: int | None = None
        self._spent: int | None = None
        """The number of the last version that a server may run, though its sync may have failed."""
        self._rollout: ServerRollout | None = None
        """That of a sync which has neither ended nor been cleaned up after."""
        self._handle: Handle | None = None
        self._with_adapter: Sequence[str] = ()
        """The tensors of the base that travel with this version's adapter."""
        for each in urls:
            self.add_server(each)

    def add_server(self, url: str) -> None:
        """Feed one more server from the next sync on."""
        for each in server_urls(url):
            self._replicas.add(self._control(each, self._timeout))
        self._prepared = False

    def wait_for_servers(self, timeout: float | None = None) -> None:
        """Wait until enough servers are up, and refuse one that cannot take a sync. Returns at once while connected."""
        self._settle()
        self._replicas.bring_in(self._unconnected(), self._timeout if timeout is None else timeout)

    def send(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Report:
        """Stage `weights`, pause the servers, write and verify, and resume them. An iterable needs a `manifest`.

        After a failure the servers are as they were, unless the error's `weights_touched` is set. Then those that hold
        part of a version stay paused until a later `send` succeeds. Sharded (FSDP2) weights are sent by calling this on
        every rank. `version` must grow; by default it is one more than the last.
        """
        started = time.perf_counter()
        with self._policy.watching(weights, self._reached):
            source = Source(self._as_sent(weights))
            return send_now(source, partial(self._capture, source, manifest, version, started))

    def send_async(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Handle:
        """`send`, but return once the weights may change again. The handle's `result` is the report.

        Now and then the check of behaviour is due, which needs the model as it was sent. Then this waits for the end.
        """
        started = time.perf_counter()
        with self._policy.watching(weights, self._reached, self._settle):
            source = Source(self._as_sent(weights))
            self._handle = send_in_background(source, partial(self._capture, source, manifest, version, started))
            return self._handle

    def check(self, model: torch.nn.Module) -> float:
        """The mean gap between a server's log-probabilities and `model`'s, for the server where it is widest.

        `model` is left as it was. If it is sharded, call this on every rank.
        """
        self._settle()
        return self._policy.gap(model, list(self._replicas.present.values()), self.wait_for_servers)

    def close(self) -> None:
        """Let a sync in flight end, and let go of servers, address and snapshot. A later `send` starts afresh."""
        try:
            self._settle()
        finally:
            self._hang_up()
            self._policy.let_go()

    def __enter__(self: Sync) -> Sync:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _control(self, url: str, timeout: float) -> Control:
        """The control of the server at `url`. Making it sends no request."""

    @property
    def _servers(self) -> list[Control]:
        return self._replicas.servers

    def _as_sent(self, weights: Weights) -> Weights:
        """The tensors that travel, under their names. A subclass may give `AdapterTensors`."""
        return cast(Weights, self._policy.names.weights(weights))

    def _inspect_new_servers(self) -> None:
        """Wait for the servers only if one has never been heard from."""
        if not all(server.workers for server in self._replicas.present.values()) or not self._replicas.present:
            self.wait_for_servers()

    def _settle(self) -> None:
        if self._handle is not None:
            self._handle.settle()

    def _hang_up(self) -> None:
        self._prepared = False
        sender, self._sender, self._listening_at = self._sender, None, None
        if sender is not None:
            sender.close()

    def _unconnected(self) -> list[Hashable]:
        return self._replicas.unconnected(self._sender.replicas if self._sender else {})

    def _capture(self, source: Source, manifest: Manifest | None, version: int | None, started: float) -> Finish | None:
        self._settle()
        if self._rollout:  # a Ctrl-C came between the two halves of the last sync
            self._fail(KeyboardInterrupt())
        source.inspect(self._survey, look_ahead=self._sender is None and is_other_rank())
        if source.only_gathers:
            return None
        if isinstance(source.held, AdapterTensors) != self._policy.adapter:
            self._hang_up()  # the workers are told it as they connect
            self._policy.adapter = not self._policy.adapter
        self._with_adapter = getattr(source.held, "of_base", ())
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
        number = next_version(self._spent if version is None else self._version, version)
        try:
            sender = self._connect(source, specs)
            connecting = time.perf_counter() - started
            narrowed, wanted = self._policy.narrow(source, specs)
            rollout = ServerRollout(
                self._replicas.present, self._pause, self._replicas.spare, self._timeout, self._policy.buffers
            )
            self._rollout = rollout
            finish = sender.capture(narrowed, wanted, number, rollout)
        except BaseException as error:
            self._fail(error)
            raise

        def rest() -> Report:
            narrowed.released = source.released
            return self._finish(finish, rollout, number, started, connecting)

        return rest

    def _finish(self, finish: Finish, rollout: ServerRollout, number: int, started: float, connecting: float) -> Report:
        report = None
        try:
            report = finish()
            verified_at = time.perf_counter()
            committed = rollout.results()
        except BaseException as error:
            if report:
                vars(error)["weights_touched"] = True
            if getattr(error, "weights_touched", False):
                self._spent = number
            self._fail(error)
            raise
        self._version = self._spent = number
        servers, ended = self._replicas.all, time.perf_counter()
        for replica, cause in rollout.left_out.items():
            logger.warning("%s was left out of version %d: %s", servers[replica].url, report.version, cause)
        self._replicas.absent |= rollout.left_out
        self._rollout = None
        self._reached[:] = self._replicas.present.values()
        # A server that falls back by layer has said so itself.
        fallback = None if report.fallback else next((each.fallback for each in committed if each.fallback), None)
        if self._policy.adapter:
            fallback = WHOLE_ADAPTER
        draining = max((each.drain_seconds for each in committed), default=0.0)
        # The sender's own `pause` runs from asking for the commit until the workers are ready to write.
        http = max(0.0, report.stages["pause"] - draining) + ended - verified_at
        stages = {"connect": connecting + report.stages["connect"], "pause": draining, "http": http}
        return replace(
            report,
            seconds=ended - started,
            stages=report.stages | stages,
            pause_seconds=max((each.pause_seconds for each in committed if each.pause_seconds), default=None),
            dense_reason=fallback if fallback and report.mode == "dense" else report.dense_reason,
            fallback={"*": fallback} if fallback and not self._policy.adapter else report.fallback,
            repaired=(*report.repaired, *self._with_adapter),
            caught_up=tuple(servers[replica].url for replica in report.caught_up if replica not in rollout.left_out),
            left_out={servers[replica].url: str(cause) for replica, cause in self._replicas.absent.items()},
        )

    def _fail(self, error: BaseException) -> None:
        self._hang_up()
        if self._rollout is not None:
            self._rollout.abandon(error)
            self._rollout = None
        if getattr(error, "weights_touched", False) and self._pause:
            logger.error("The sync failed after its first write. A server with part of it stays paused until the next.")

    def _bring_in(self) -> list[Hashable]:
        """Find out which of the servers that are not connected take part. Returns all that are not connected."""
        replicas, sender = self._replicas, self._sender
        if sender and replicas.absent:
            # A server that thaws may act on an old request to connect, and its engine stands still while it waits.
            with suppress(PeerLostError, DeadlineError):  # then all were dropped, and are brought in below
                sender.turn_away()
        lacking = list(dict.fromkeys([*self._unconnected(), *replicas.absent]))
        if lacking:
            for replica in lacking if sender else ():
                cast(Sender, sender).disconnect(replica)
            # A server that has just been lost is reported at once. The next call waits for it to come back.
            replicas.bring_in(lacking, 0 if self._prepared else self._timeout)
        return lacking

    def _connect(self, source: Source, specs: list[TensorSpec]) -> Sender:
        """Connect the servers that take part, and have each check a manifest that it has not seen."""
        replicas = self._replicas
        # An adapter's servers were brought in as it was made, and no other has had its base compared.
        lacking = self._unconnected() if self._policy.adapter else self._bring_in()
        sender = self._sender
        if sender and specs == self._agreed and all(replica in replicas.absent for replica in lacking):
            return sender
        try:
            return self._prepare(source, specs)
        except (PeerLostError, DeadlineError):
            if replicas.spare <= 0:
                raise
            self._hang_up()
            before = len(replicas.absent)
            replicas.probe(replicas.present)
            if replicas.spare < 0 or len(replicas.absent) == before:
                raise
            return self._prepare(source, specs)

    def _prepare(self, source: Source, specs: list[TensorSpec]) -> Sender:
        present = self._replicas.present
        address = self._address or self._default_address()
        if self._sender is None or address != self._listening_at:
            self._hang_up()
            # Nearly every value of an adapter changes at every step.
            options: dict[str, Any] = {"delta": False} if self._policy.adapter else {}
            self._sender, self._listening_at = self._make_sender(address, **options), address
        sender = self._sender
        sender.receivers = sum(server.workers for server in present.values())
        # A healthy server must outlast the trainer's wait for a frozen one.
        patience = self._timeout if self._replicas.minimum is None else min(3 * self._timeout, MAX_TIMEOUT)
        connect = partial(Connect, timeout=patience, stage=True, adapter=self._policy.adapter)
        calls = [partial(server.prepare, connect(str(replica)), MAX_TIMEOUT) for replica, server in present.items()]
        _, served = run_with_requests(sender, partial(sender.prepare, specs, source.device), calls, self._timeout)
        wanted = self._policy.connect(
            dict(zip((server.url for server in present.values()), served, strict=True)), specs
        )
        if wanted != specs:
            run_with_requests(sender, partial(sender.prepare, wanted, source.device), calls, self._timeout)
        self._prepared, self._agreed = True, specs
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
