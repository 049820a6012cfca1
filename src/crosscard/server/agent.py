"""The one place that knows which version an engine holds, and that pauses, writes and resumes it."""

import logging
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

import msgspec
from msgspec.structs import replace

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, UsageError
from crosscard.protocol import (
    MAX_TIMEOUT,
    Answer,
    Call,
    Commit,
    Connect,
    Dial,
    Halt,
    Inspect,
    Look,
    PauseMode,
    Prepare,
    Status,
    Version,
    Watch,
    joined,
)
from crosscard.server.engine import NO_VERSION, Engine
from crosscard.server.tether import Tether
from crosscard.text import printable

_ANSWER = msgspec.msgpack.Decoder(Answer)
_LOOK_SECONDS = 0.02


class Agent:
    """Its weights are unknown, hold `version`, or are unfit: torn, or wrong by the trainer's check.

    While they are unfit the engine stays paused, whoever asks it to resume.
    """

    def __init__(self, engine: Engine, logger: logging.Logger) -> None:
        self.id, self.engine, self.logger = secrets.token_hex(8), engine, logger
        self.version: Version | None = None
        self.of_workers = Status()
        """As of their last answer."""
        self._failed_check: str | None = None
        self._owes_resume = False
        """It is paused only because its weights are unfit."""
        self._totals: dict[str, float] = {}
        self._tether: Tether | None = None

    def attend(self, name: str, address: str | None = None, token: str | None = None) -> None:
        """Look for a trainer from now on: at `address`, at CROSSCARD_ADDRESS, or else at a private socket `name`."""
        given = address or os.environ.get("CROSSCARD_ADDRESS")
        if self._tether is None or (address and (address, token) != (self._tether.address, self._tether.token)):
            self.close()
            self._tether = Tether(self, given or name, not given, token)

    def close(self) -> None:
        if self._tether is not None:
            self._tether.close()

    @property
    def status(self) -> Status:
        """All that is known without asking the engine."""
        own = replace(
            self.of_workers,
            agents=(self.id,),
            version=self.version,
            failed_check=self._failed_check,
            totals=self._totals,
        )
        return self._tether.describe(own) if self._tether else own

    def answer(
        self, call: Call, given_up: Callable[[], bool] = lambda: False, early: Callable[[Answer], None] = lambda _: None
    ) -> Answer:
        """From any thread but the engine's. It never raises.

        A commit's answer first goes to `early`, within `Engine.run`, as a running engine keeps this thread waiting.
        """
        try:
            if isinstance(call, Connect) and self._tether:
                self._tether.dial_now()
            if isinstance(call, Look | Connect):
                return Answer(self.status)
            if isinstance(call, Commit):
                return self._commit(call, given_up, early)
            if isinstance(call, Halt):
                return self._halt(call)
            if isinstance(call, Prepare):
                return self._prepare(call)
            return self.engine.run(partial(self._ask, call))
        except CrosscardError as error:
            return Answer.failed(error, self.status)
        except Exception as error:  # workers never raise, so this is the engine's own, as when one of them has died
            self.logger.exception("crosscard could not answer its trainer")
            lost = PeerLostError(f"The server's engine failed ({type(error).__name__}: {error}). See its log.")
            return Answer.failed(lost, self.status)

    def watch(self, after: bool) -> None:
        """Within `Engine.run`, on both sides of someone else's call to the workers, which may change the weights."""
        if self.version is not None:
            self._ask(Watch(after))
        if after and self._tether:
            self._tether.refresh()

    def may_resume(self, awake: bool) -> bool:
        """Within `Engine.run`: whether someone else may resume the engine. With `awake`, no memory may be asleep."""
        status = self._ask(Inspect()).status
        if self._tether:
            self._tether.refresh()
        if not status.is_fit:
            self.logger.error(
                "crosscard keeps the server paused: a sync failed after its first write, or its check. Sync again."
            )
        elif awake and status.asleep:
            self.logger.info("crosscard keeps the server paused until its %s wakes", " and ".join(status.asleep))
        return self.engine.agree(status.is_fit and not (awake and status.asleep))

    def _ask(self, call: Call) -> Answer:
        answer = joined([_ANSWER.decode(each) for each in self.engine.call_workers(msgspec.msgpack.encode(call))])
        self.of_workers = answer.status
        if isinstance(call, Commit) and answer.error is None:
            self.version, self._failed_check = call.version, None
            self.engine.publish(str(call.version.number))
        elif self.version is not None and (answer.status.torn or answer.status.changed):
            self.version = None
            self.engine.publish(NO_VERSION)
        return replace(answer, status=replace(self.status, paused=self.engine.is_paused()))

    def _prepare(self, call: Prepare) -> Answer:
        assert self._tether is not None  # which has brought the call
        dial = partial(self._ask, Dial(call, self._tether.place(), self._tether.token))
        if self.engine.in_lockstep:  # the trainer waits for all of them, and one would wait for another's step
            return self._paused("keep", dial, call.timeout, lambda: False, resumes=False)
        return self.engine.run(dial)

    def _commit(self, call: Commit, given_up: Callable[[], bool], early: Callable[[Answer], None]) -> Answer:
        def write() -> Answer:
            if call.pause and not self.engine.clear_caches(call.pause):
                raise CrosscardError(
                    "The server could not clear its prefix cache, so no weights were sent. See its log."
                )
            return self._ask(call)

        def write_as_it_is() -> Answer:
            answer = write()
            if not answer.status.is_fit and not answer.status.paused:
                self._owes_resume = True
                self.engine.pause("keep")
            elif self._owes_resume:
                self._resume(was_running=False, wanted=True)
            return answer

        def conclude(answer: Answer) -> Answer:
            if answer.error is None and (last := answer.status.last_sync):
                paused = answer.pause_seconds or 0
                self._count(syncs=1, sync_seconds=last.seconds, pause_seconds=paused, bytes=last.wire_bytes)
            early(answer)
            return answer

        if call.pause:
            return self._paused(call.pause, write, call.timeout, given_up, resumes=True, then=conclude)
        return self.engine.run(lambda: conclude(write_as_it_is()))

    def _halt(self, call: Halt) -> Answer:
        def condemn() -> Answer:
            self._failed_check = printable(call.why[:1000])
            self._count(failed_checks=1)
            self.logger.error("crosscard keeps the server paused until a sync succeeds. %s", self._failed_check)
            return self._ask(Inspect())

        return self._paused("abort", condemn, call.timeout, lambda: False, resumes=False)

    def _paused(
        self,
        mode: PauseMode,
        work: Callable[[], Answer],
        timeout: float,
        given_up: Callable[[], bool],
        resumes: bool,
        then: Callable[[Answer], Answer] = lambda answer: answer,
    ) -> Answer:
        """Do `work` while nothing generates. With `resumes`, its success ends anyone's pause, and not only this one."""
        engine, started, was_running = self.engine, 0.0, False

        def begin() -> "Answer | Future[None]":
            nonlocal started, was_running
            started, was_running = time.perf_counter(), not engine.is_paused()
            # A paused server may still be draining. But `wait` would also run the requests that it has kept.
            draining = engine.pause(mode) if was_running or self._can_run(self._ask(Inspect()).status) else None
            return draining or finish(None)  # an idle engine is spared a second turn

        def finish(failure: BaseException | None) -> Answer:
            drained, succeeded = time.perf_counter(), False
            if not engine.is_paused():
                raise failure or UsageError("Someone resumed the server during the sync. Sync again.")
            try:
                if failure is not None:
                    raise failure
                answer = work()
                succeeded = answer.error is None
            finally:
                self._resume(was_running, wanted=succeeded and resumes)
            return then(replace(answer, pause_seconds=time.perf_counter() - started, drain_seconds=drained - started))

        if isinstance(begun := engine.run(begin), Answer):
            return begun
        return engine.run(partial(finish, self._drain(begun, timeout, given_up)))

    def _drain(self, draining: "Future[None]", timeout: float, given_up: Callable[[], bool]) -> BaseException | None:
        """Engines in lockstep cannot take a pause back until all have reached it."""
        patient = self.engine.in_lockstep
        deadline = time.monotonic() + (MAX_TIMEOUT if patient else timeout)
        while wait([draining], _LOOK_SECONDS).not_done:
            if given_up() and not patient:
                return PeerLostError("The trainer gave up while the server drained. Sync again.")
            if time.monotonic() > deadline:
                return DeadlineError(
                    f"The server did not pause within {timeout:g} s. It is stuck, or its requests run for longer: "
                    "raise the timeout, or pause with 'abort' or 'keep'."
                )
        return draining.exception()

    def _resume(self, was_running: bool, wanted: bool) -> None:
        status = replace(self.of_workers, failed_check=self._failed_check)
        self._owes_resume |= was_running
        # Memory that sleeps is for its owner to wake.
        if self.engine.agree(status.is_fit and (was_running or (wanted and not status.asleep))):
            self._owes_resume = False
            self.engine.resume()

    def _count(self, **more: float) -> None:
        self._totals = self._totals | {name: self._totals.get(name, 0) + each for name, each in more.items()}

    def _can_run(self, status: Status) -> bool:
        return self.engine.agree(status.is_fit and not status.asleep)
