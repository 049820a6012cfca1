"""A trainer that syncs to the servers through `Sync`."""

import logging
import signal
import threading
import time
from multiprocessing.connection import Client
from types import SimpleNamespace

import msgspec

from benchmarks.faults.player import check
from benchmarks.faults.servers.victim import IDLE, Victim
from benchmarks.faults.servers.weights import tensors_of, words_at
from crosscard import CrosscardError, DeadlineError, PeerLostError
from crosscard.sync.sender import outlet
from crosscard.trainer import server, sync

URLS = [f"http://server-{number}" for number in range(3)]
"""Names only: a request goes to the Unix socket of that name in the arena's folder."""


def path_of(folder, url):
    return f"{folder}/{url.removeprefix('http://')}"


class Server(server.Server):
    def __init__(self, url, path, timeout):
        super().__init__(url, timeout)
        self._path = path

    def wait_until_up(self, seconds):
        self.inspect()  # the arena starts a server before it expects anything of it

    def _request(self, call, timeout):
        try:
            with Client(self._path) as connection:
                connection.send(msgspec.to_builtins(call))
                if connection.poll(timeout):
                    return connection.recv()
        except (EOFError, OSError) as error:
            raise PeerLostError(f"No answer from {self.url} to {call}: {error!r}") from None
        raise DeadlineError(f"{self.url} did not answer {call} in time.")


class Sync(sync.Sync):
    def __init__(self, folder, **options):
        self._folder = folder
        super().__init__(URLS, transport="shm", delta=True, **options)

    def _server(self, url, timeout, api_key):
        return Server(url, path_of(self._folder, url), timeout)


class Trainer(Victim):
    marks = {  # noqa: RUF012
        ("track.py", "_prepare", "call"): ["connecting"],
        ("publisher.py", "capture", "call"): ["staging"],
        ("publisher.py", "catch_up", "call"): ["staging"],
        ("audience.py", "commit", "call"): ["staged"],
        ("outlet.py", "_publish", "call"): ["committing", "staged"],
        ("peer.py", "end", "call"): ["committing"],
        ("outlet.py", "commit", "return"): ["resuming"],
        ("peer.py", "commit", "return"): ["resuming"],
    }
    _sync = None

    def __init__(self, pipe, blows, promised):
        super().__init__(pipe, blows)
        self.promised = promised

    def arm(self, **blow):
        super().arm(**blow)
        threading.settrace(self.tracer)  # for a catch-up, which begins between two syncs

    def strike(self):
        if self._number == signal.SIGKILL:
            self.promised.value, self.promised = 0, SimpleNamespace()
        super().strike()

    def open(self, **options):
        logging.disable()
        self.promised.value = 0
        if self._sync:
            self._sync.close()
        self._sync, self._words = Sync(**options), words_at(0).copy()
        self._weights = tensors_of(self._words)

    def sync(self, step, stream, background, room):
        outlet.stage_limit = lambda: room  # CROSSCARD_STAGE_MB is too coarse for these weights
        self._words[:] = words_at(step)
        manifest = [(name, each.dtype, each.shape) for name, each in self._weights.items()]
        # Out of order, so that each tensor takes a frame.
        weights = iter(list(self._weights.items())[::-1]) if stream else self._weights
        threading.settrace(self.tracer)
        self.follow()
        try:
            if background:
                handle = self._sync.send_async(weights, manifest, version=step)
                self._words[:] = 1  # the next training step
                report = handle.result()
            else:
                report = self._sync.send(weights, manifest, version=step)
        except CrosscardError as error:
            return {"error": repr(error), "touched": error.weights_touched, "at": time.monotonic()}
        finally:
            self.state, self.catching_up = IDLE, False
        self.promised.value = step
        check(not stream or next(weights, None) is None, "the stream was not run to its end")
        fields = {name: getattr(report, name) for name in ("mode", "staged", "left_out", "caught_up")}
        return {**fields, "at": time.monotonic()}
