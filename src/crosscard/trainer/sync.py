"""Keeps the weights of inference servers equal to a trainer's."""

import logging
import os
import secrets
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, TypeVar, get_args

import torch

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, UsageError
from crosscard.policy.adapter import AdapterTensors, LoraMode
from crosscard.protocol import MAX_TIMEOUT, Commit, PauseMode, Version
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report
from crosscard.sync.sender import Manifest
from crosscard.sync.sender.handle import Finish, Handle, send_in_background, send_now
from crosscard.sync.sender.sharded import is_other_rank
from crosscard.sync.sender.source import Source, Weights
from crosscard.sync.sender.versions import next_version
from crosscard.sync.weights import Survey
from crosscard.trainer import keys
from crosscard.trainer.addresses import server_urls
from crosscard.trainer.converter import Converter
from crosscard.trainer.fleet import Fleet
from crosscard.trainer.guard import CheckMode, PolicyGuard
from crosscard.trainer.member import Member, S
from crosscard.trainer.names import Rename
from crosscard.trainer.rollout import ServerRollout, with_pause
from crosscard.trainer.track import Track

logger = logging.getLogger("crosscard")

Self = TypeVar("Self", bound="Sync[Any]")


class Sync(ABC, Generic[S]):
    """Syncs weights to one or more servers, none of which generates from a part of a version, or from an old one.

    A subclass gives `_server` for its kind of server. `crosscard.VLLMSync` is one, and describes the arguments.
    """

    _key_variable = "VLLM_API_KEY"
    _converter_kind = Converter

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
        self._pause, self._timeout, self._api_key = pause, timeout, keys.api_key(api_key, self._key_variable)
        transport = transport or os.environ.get("CROSSCARD_TRANSPORT") or "auto"
        self._options = {"transport": transport, "delta": delta, "timeout": timeout, "checksum": checksum}
        self.origin = os.path.basename(sys.argv[0]) if sys.argv else ""
        """What `crosscard status` calls the source of these versions."""
        self.version: Version | None = None
        """The last that was sent."""
        self.policy = PolicyGuard(exclude, rename, check, timeout)
        # Nothing that the client owns may refer to it, so that one that is dropped lets go of its servers at once.
        me = weakref.proxy(self)
        place = os.fspath(address) if address else os.environ.get("CROSSCARD_ADDRESS")
        hooks = weakref.WeakMethod(self._catch_up), weakref.WeakMethod(self.close)
        self._fleet: Fleet[S] = Fleet(place, token, min_servers, timeout, *hooks)
        self.converter = self._converter_kind(
            lora, self._fleet, self.policy, lambda: me._muster(), bool(pause), timeout
        )
        weakref.finalize(self, self._fleet.close)
        self._turn = threading.RLock()
        """Held by the caller's thread, or by the one that catches a server up."""
        self._track: Track | None = None
        self._survey: Survey | None = None
        self._spent: int | None = None
        """The highest number that a server may run, though its sync may have failed."""
        self._rollout: ServerRollout | None = None
        """That of a sync which has neither ended nor been cleaned up after."""
        self._handle: Handle | None = None
        self._caught_up: list[str] = []
        for each in urls:
            self.add_server(each)

    @property
    def servers(self) -> list[S]:
        return [member.server for member in self._fleet.members]

    @property
    def model_name(self) -> str:
        """The `model` to name in a request, to generate from what was sent.

        Where the servers may be sent an adapter it is the adapter's, which serves whatever is sent later too.
        """
        if not (present := self._fleet.present) or not all(member.server.status.workers for member in present):
            self.wait_for_servers()
        statuses = [member.server.status for member in self._fleet.present]
        undecided = self._spent is None and self._handle is None and self.converter.lora != "merge"
        if (self.policy.adapter or undecided) and all(each.adapter for each in statuses) and statuses[0].adapter:
            return statuses[0].adapter.name
        return statuses[0].model_name

    def add_server(self, url: str) -> None:
        """Feed one more server. It is caught up at once if the last version can be sent again, and else by the next."""
        with self._turn:
            for each in server_urls(url):
                self._fleet.add(self._server(each, self._timeout, self._api_key))

    def wait_for_servers(self, timeout: float | None = None) -> None:
        """Wait until enough servers are up, and refuse one that cannot take a sync. Returns at once while connected."""
        with self._turn:
            self._settle()
            self._fleet.inspect(self._timeout if timeout is None else timeout)

    def send(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Report:
        """Stage `weights`, pause the servers, write and verify, and resume them. An iterable needs a `manifest`.

        After a failure the servers are as they were, unless the error's `weights_touched` is set. Then those that hold
        part of a version stay paused until a later `send` succeeds. Sharded (FSDP2) weights are sent by calling this on
        every rank. `version` must grow; by default it is one more than the last, or than the servers show.
        """
        started = time.perf_counter()
        with self._turn, self.policy.watching(weights, self._current):
            source = self._source(weights)
            return send_now(source, partial(self._capture, source, manifest, version, started))

    def send_async(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Handle:
        """`send`, but return once the weights may change again. The handle's `result` is the report.

        Now and then the check of behaviour is due, which needs the model as it was sent. Then this waits for the end.
        """
        started = time.perf_counter()
        with self._turn, self.policy.watching(weights, self._current, self._settle):
            source = self._source(weights)
            self._handle = send_in_background(source, partial(self._capture, source, manifest, version, started))
            return self._handle

    def check(self, model: torch.nn.Module) -> float:
        """The mean gap between a server's log-probabilities and `model`'s, for the server where it is widest.

        `model` is left as it was. If it is sharded, call this on every rank.
        """

        def ready() -> list[Member[S]]:
            self.wait_for_servers()
            if self.policy.owed_proofs:
                self._muster()
            return self._fleet.present

        with self._turn:
            self._settle()
            return self.policy.gap(model, ready)

    def sends_adapter_of(self, model: torch.nn.Module) -> bool:
        """Whether the servers take this PEFT model's adapter alone. If not, the caller may merge it in its own way."""
        with self._turn, self._giving_up():
            return self.converter.sends_adapter_of(model)

    def complain(self, message: str) -> None:
        """The servers run another policy, for this reason. Stop them, or warn, as `check` asks."""
        with self._turn:
            self._settle()
            self.policy.complain(message, self._current())

    def renumber(self) -> None:
        """Let the next version have any number. If that does not grow, it begins a new run."""
        self._spent = None

    def close(self) -> None:
        """Let a sync in flight end, and let go of servers, address and snapshot. A later `send` starts afresh."""
        with self._turn:
            try:
                self._settle()
            finally:
                self._fleet.close()
                self._close_track()
                self.converter.let_go()
                self.policy.let_go()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _server(self, url: str, timeout: float, api_key: str | None) -> S:
        """The server at `url`. Making it sends no request."""

    def _current(self) -> list[Member[S]]:
        """The servers that hold the last version."""
        return [member for member in self._fleet.members if self.version and member.holds(self.version)]

    def _settle(self) -> None:
        if self._handle is not None:
            self._handle.settle()

    def _source(self, weights: Weights) -> Source:
        for member in self._fleet.members:
            member.forewarn()
        with self._giving_up():
            converted = self.converter.convert(weights)
        return Source(converted)

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._handle is None or self._handle.done():
                self._fail(error)  # so that the next sync asks every server again
            raise

    def _muster(self) -> None:
        self._settle()
        if self._rollout:  # a Ctrl-C came between the two halves of the last sync
            self._fail(KeyboardInterrupt())
        # A server that has just been lost is reported at once. The next call waits for it to come back.
        lost = self._track is not None and all(member.server.status.workers for member in self._fleet.members)
        self._fleet.muster(0 if lost else self._timeout)

    def _capture(self, source: Source, manifest: Manifest | None, version: int | None, started: float) -> Finish | None:
        self._settle()
        source.inspect(self._survey, look_ahead=self._track is None and is_other_rank())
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
            specs = self.policy.names.manifest(manifest)
        if version is not None:
            version = next_version(self.version.number if self.version and self._spent is not None else None, version)
        try:
            self.policy.adapter = isinstance(source.held, AdapterTensors)
            track = self._connect(specs, source.device)
            connecting = time.perf_counter() - started
            narrowed = track.narrow(source)
            call = Commit(self._next(version), self._pause, self._timeout)
            rollout = self._rollout = ServerRollout(self._fleet.present, call, self._fleet.leave_out, track.buffers)
            self._fleet.foretell(call.version)
            finish = track.sender.capture(narrowed, track.manifest, call.version.number, rollout)
        except BaseException as error:
            self._fail(error)
            raise

        def rest() -> Report:
            narrowed.released = source.released
            report = self._finish(finish, rollout, connecting)
            repaired = (*report.repaired, *getattr(source.held, "of_base", ()))
            return replace(report, seconds=time.perf_counter() - started, repaired=repaired)

        return rest

    def _connect(self, specs: Sequence[TensorSpec], device: torch.device) -> Track:
        """Connect the servers that take part. One that is lost meanwhile is left out, if `min_servers` allows."""
        fleet = self._fleet
        if not self.policy.adapter:  # an adapter's servers came as it was made, and no other has had its base compared
            self._muster()
        try:
            return self._track_for(fleet.present, specs, device)
        except (PeerLostError, DeadlineError):
            if fleet.spare <= 0 or self.policy.adapter:
                raise
            fleet.hang_up()
            if not fleet.find_lost():
                raise
        self._close_track()
        fleet.muster(0)
        return self._track_for(fleet.present, specs, device)

    def _track_for(
        self, members: Sequence[Member[S]], specs: Sequence[TensorSpec], device: torch.device, resending: bool = False
    ) -> Track:
        fleet, track = self._fleet, self._track
        assert fleet.listener is not None
        if track is None or (track.adapter, track.listener) != (self.policy.adapter, fleet.listener):
            self._close_track()
            track = self._track = Track(self.policy.adapter, fleet.listener, fleet.admits, **self._options)
        # A healthy server must outlast the trainer's wait for a frozen one.
        patience = self._timeout if fleet.minimum is None else min(3 * self._timeout, MAX_TIMEOUT)
        track.connect(members, specs, device, patience, self.policy.connect, resending)
        return track

    def _next(self, asked: int | None) -> Version:
        held = [link.version for member in self._fleet.present for link in member.links if link.version]
        shown = max((each.number for each in held), default=0)
        number = next_version(max(self._spent or 0, shown), None) if asked is None else asked
        last = self.version
        # A number must never stand for two sets of weights in one run.
        grows = last and number > max(last.number, self._spent or 0)
        return Version(last.run if last and grows else secrets.token_hex(4), number, self.origin)

    def _finish(self, finish: Finish, rollout: ServerRollout, connecting: float) -> Report:
        report, version, fleet = None, rollout.call.version, self._fleet
        try:
            report = finish()
            verified_at = time.perf_counter()
            answers = rollout.results()
        except BaseException as error:
            if report:
                vars(error)["weights_touched"] = True
            if getattr(error, "weights_touched", False):
                self._spent = version.number
            self._fail(error)
            raise
        self.version, self._spent, self._rollout = version, version.number, None
        fleet.announce(version, self._can_repeat())
        for member, cause in rollout.left_out.items():
            logger.warning("%s was left out of version %d: %s", member.url, version.number, cause)
        now = [url for url in map(rollout.url_of, report.caught_up) if url]
        for url in now:
            logger.warning("%s lacked the last version, and was sent version %d whole.", url, version.number)
        caught_up, self._caught_up = tuple(dict.fromkeys([*self._caught_up, *now])), []
        left_out = {member.url: str(member.error) for member in fleet.members if member.error}
        report = replace(report, caught_up=caught_up, left_out=left_out)
        return with_pause(report, answers, self.policy.adapter, connecting, time.perf_counter() - verified_at)

    def _fail(self, error: BaseException) -> None:
        self._rollout = None
        self._close_track()
        self._fleet.hang_up()
        self._fleet.announce(self.version, coming=False)
        if getattr(error, "weights_touched", False) and self._pause:
            logger.error("The sync failed after its first write. A server with part of it stays paused until the next.")

    def _close_track(self) -> None:
        track, self._track = self._track, None
        if track is not None:
            track.sender.close()

    def _can_repeat(self) -> bool:
        track = self._track
        return track is not None and (self.converter.can_repeat() if track.adapter else track.sender.can_resend)

    def _catch_up(self) -> None:
        """On a thread of the fleet's: send the last version to the servers that have come back without it."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            if self._rollout is None and (self._handle is None or self._handle.done()) and self.version and self._track:
                self._send_again(self.version, self._track)
        except CrosscardError as error:
            logger.warning("A server could not be caught up, and answers nothing until the next sync. %s", error)
            if self._track:
                self._track.sender.disconnect()
            self._fleet.hang_up()
            self._fleet.announce(self.version, isinstance(error, PeerLostError | DeadlineError) and self._can_repeat())
        finally:
            self._turn.release()

    def _send_again(self, version: Version, track: Track) -> None:
        if not (behind := self._fleet.recall()):
            return
        members = [each for each in self._fleet.members if each in behind or (each.is_linked and each.holds(version))]
        adapter = self.converter.last_adapter(members) if track.adapter else None
        specs = track.given
        if adapter is not None:
            (source := Source(adapter)).inspect(None, look_ahead=False)
            specs = source.survey.manifest if source.survey else specs
        try:
            self._track_for(members, specs, track.device, resending=True)
        finally:
            track.given = track.given or specs  # so that a failure here does not cost the baseline
        call = Commit(version, self._pause or "wait", self._timeout)
        rollout = ServerRollout(members, call, lambda member, error: False, track.buffers)
        if adapter is None:
            track.sender.resend(rollout)
        else:
            track.sender.capture(track.narrow(source), track.manifest, version.number, rollout)()
        rollout.results()
        for member in behind:
            logger.warning("%s lacked version %d, and has been caught up.", member.url, version.number)
            self._caught_up.append(member.url)
