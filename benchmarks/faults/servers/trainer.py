"""A trainer that syncs to the servers through `ServerSync`."""

import logging
import threading
import time
from multiprocessing.connection import Client
from types import SimpleNamespace

import msgspec

from benchmarks.faults.player import check
from benchmarks.faults.servers.victim import IDLE, Victim
from benchmarks.faults.servers.weights import tensors_of, words_at
from crosscard import CrosscardError, DeadlineError, PeerLostError
from crosscard.protocol import reported_error
from crosscard.sync.sender import outlet
from crosscard.trainer.client import ServerSync
from crosscard.trainer.steps import CommitInSteps

URLS = [f"http://server-{number}" for number in range(3)]
"""Names only: a request goes to the Unix socket of that name in the arena's folder."""


def path_of(folder, url):
    return f"{folder}/{url.removeprefix('http://')}"


class Control(CommitInSteps):
    """A `ServerControl`."""

    workers, commits_by_socket = 1, False

    def __init__(self, url, path, timeout):
        super().__init__(self)
        self.url, self._path, self._timeout = url, path, timeout

    def wait_until_healthy(self, seconds):
        self.probe()  # the arena starts a server before it expects anything of it

    def probe(self):
        self.is_paused()

    def inspect(self, pause):
        self.probe()

    def prepare(self, request, timeout):
        self._statuses("prepare", msgspec.structs.asdict(request), timeout=timeout)

    def is_paused(self):
        return self._request("is_scheduler_paused")

    def is_fit_to_run(self):
        return not self._statuses("collective_rpc", "crosscard_status")[0].torn

    def pause(self, mode):
        self._request("pause_scheduler", mode)

    def clear_caches(self):
        self._request("reset_prefix_cache")

    def update(self, timeout):
        return self._statuses("collective_rpc", "crosscard_update", timeout=timeout)

    def is_resumable(self):
        return True

    def resume(self, timeout=None):
        self._request("resume_scheduler", timeout=timeout)

    def restore(self, timeout):
        if self.commits_by_socket:
            self._request("restore", timeout=timeout)
        super().restore(timeout)

    def _statuses(self, *request, timeout=None):
        (status,) = self._request(*request, timeout=timeout)
        if status["error"]:
            raise reported_error(self.url, *status["error"])
        return [SimpleNamespace(**status)]

    def _request(self, *request, timeout=None):
        try:
            with Client(self._path) as connection:
                connection.send(request)
                if connection.poll(timeout or self._timeout):
                    return connection.recv()
        except (EOFError, OSError) as error:
            raise PeerLostError(f"No answer from {self.url} to {request[0]}: {error!r}") from None
        raise DeadlineError(f"{self.url} did not answer {request[0]} in time.")


class Sync(ServerSync):
    def __init__(self, folder, **options):
        self._folder = folder
        super().__init__(URLS, transport="shm", delta=True, **options)

    def _control(self, url, timeout):
        return Control(url, path_of(self._folder, url), timeout)


class Trainer(Victim):
    marks = {  # noqa: RUF012
        ("client.py", "_prepare", "call"): ["connecting"],
        ("publisher.py", "capture", "call"): ["staging"],
        ("publisher.py", "catch_up", "call"): ["staging"],
        ("audience.py", "commit", "call"): ["staged"],
        ("outlet.py", "_publish", "call"): ["committing", "staged"],
        ("peer.py", "end", "call"): ["committing"],
        ("outlet.py", "commit", "return"): ["resuming"],
        ("peer.py", "commit", "return"): ["resuming"],
    }
    _sync = None

    def open(self, **options):
        logging.disable()
        if self._sync:
            self._sync.close()
        self._sync, self._words = Sync(**options), words_at(0).copy()
        self._weights = tensors_of(self._words)

    def sync(self, step, by_socket, stream, background, room):
        for server, choice in zip(self._sync._servers, by_socket, strict=True):
            server.commits_by_socket = choice
        outlet.stage_limit = lambda: room  # CROSSCARD_STAGE_MB is too coarse for these weights
        self._words[:] = words_at(step)
        manifest = [(name, each.dtype, each.shape) for name, each in self._weights.items()]
        # Out of order, so that each tensor takes a frame.
        weights = iter(list(self._weights.items())[::-1]) if stream else self._weights
        threading.settrace(self.tracer)
        self.follow()
        try:
            if background:
                handle = self._sync.send_async(weights, manifest)
                self._words[:] = 1  # the next training step
                report = handle.result()
            else:
                report = self._sync.send(weights, manifest)
        except CrosscardError as error:
            return {"error": repr(error), "touched": error.weights_touched, "at": time.monotonic()}
        finally:
            self.state, self.catching_up = IDLE, False
        check(not stream or next(weights, None) is None, "the stream was not run to its end")
        fields = {name: getattr(report, name) for name in ("mode", "staged", "left_out", "caught_up")}
        return {**fields, "at": time.monotonic()}
