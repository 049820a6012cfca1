"""Keeps requests running, and notes when each token of one of them arrives. It is a process of its own, so that it
never holds the trainer's interpreter.

For each line read, it starts the requests and prints a line once they generate. After a second line it ends them, and
prints the arrival times as JSON.
"""

import json
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice, pairwise
from urllib.parse import urlsplit

from urllib3.connection import HTTPConnection

from crosscard.bench.vllm.command import REQUESTS
from crosscard.bench.vllm.model import MAX_TOKENS

_PROMPT_TOKENS = 128
_SETTLING_TOKENS = 8


class Load(subprocess.Popen[bytes]):
    """The trainer's handle on that process. Each of its waits is bounded by its own socket's timeout."""

    def __init__(self, url: str, timeout: float) -> None:
        command = [sys.executable, "-m", __name__, url, str(timeout)]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards, `stall` is the longest gap between tokens, less the usual one."""
        self._ask()
        started = time.monotonic()
        yield
        gaps = [(after, after - before) for before, after in pairwise(json.loads(self._ask()))]
        usual = statistics.median(gap for at, gap in gaps if at <= started)
        self.stall: float = max(gap for at, gap in gaps if at > started) - usual

    def _ask(self) -> bytes:
        assert self.stdin
        assert self.stdout
        self.stdin.write(b"\n")
        return self.stdout.readline()


def main(url: str, timeout: float) -> None:
    prompts = [[first, *range(1, _PROMPT_TOKENS)] for first in range(REQUESTS)]  # no prefix in common
    while sys.stdin.readline():
        with closing(_start(url, prompts[1:], False, timeout)), closing(_start(url, prompts[:1], True, timeout)) as one:
            tokens = _arrivals(one)
            times = list(islice(tokens, 2 * _SETTLING_TOKENS))[_SETTLING_TOKENS:]
            print(flush=True)
            while not select.select([sys.stdin], [], [], 0)[0]:
                times.append(next(tokens))
            sys.stdin.readline()
            times += islice(tokens, _SETTLING_TOKENS)
        print(json.dumps(times), flush=True)


def _start(url: str, prompts: list[list[int]], stream: bool, timeout: float) -> HTTPConnection:
    """Closing the connection ends the requests."""
    body = {"prompt": prompts, "stream": stream, "max_tokens": MAX_TOKENS - _PROMPT_TOKENS, "ignore_eos": True}
    connection = HTTPConnection(urlsplit(url).netloc, timeout=timeout)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body | {"temperature": 0}), headers, preload_content=False)
    return connection


def _arrivals(connection: HTTPConnection) -> Iterator[float]:
    for chunk in connection.getresponse().read_chunked():
        yield from [time.monotonic()] * chunk.count(b"data: {")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
