"""The demo's second process, which stands where a vLLM server would."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError

_DEADLINE = 600


class Sampler:
    """Runs the methods of `_Server` in a process of its own. Only tokens and figures cross this pipe, never weights."""

    def __init__(self, env: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, env), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, method: str, *arguments: Any) -> None:
        with suppress(ConnectionError):  # `result` reports a dead sampler.
            self._pipe.send((method, arguments))

    def result(self) -> Any:
        if not self._pipe.poll(_DEADLINE):
            raise DeadlineError(f"the sampler gave no answer in {_DEADLINE} s. `crosscard doctor` tests the cards.")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise PeerLostError(
                f"the sampler ended with status {self._process.exitcode}. If it printed no error, it probably ran "
                "out of memory: try a smaller --model."
            ) from None
        if isinstance(answer, CrosscardError):
            raise answer
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()

    def close(self) -> None:
        self._process.kill()
        self._process.join(5)
        self._pipe.close()


class _Server:
    def __init__(self) -> None:
        from crosscard.demo import policy  # Imports torch, so it waits until this process has its mask.

        self._policy = policy

    def load(self, name: str, device_type: str, address: str) -> str:
        import torch

        from crosscard import Receiver

        self._model, _ = self._policy.load(name, self._policy.SAMPLER_DTYPE, device_type)
        self._receiver = Receiver(address, self._model)
        torch.manual_seed(0)
        return str(self._model.device.type)

    def sample(self, prompt: list[int]) -> list[list[int]]:
        return self._policy.sample(self._model, prompt)

    def receive(self) -> float:
        """Takes one version, and returns how long that kept the sampler from sampling."""
        start = time.perf_counter()
        self._receiver.receive()
        return time.perf_counter() - start

    def fingerprint(self) -> str:
        return self._policy.fingerprint(self._model)


def _serve(pipe: Connection, env: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the trainer ends this process.
    os.environ.clear()
    os.environ.update(env)
    server = _Server()
    with suppress(EOFError, ConnectionError):  # The pipe closes when the trainer ends, however it ends.
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(server, method)(*arguments)
            except CrosscardError as error:
                answer = error
            pipe.send(answer)
