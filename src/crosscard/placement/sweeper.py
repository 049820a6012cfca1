"""Ends what is left of a run after its launcher and its supervisor have both been killed.

A shell outside their tree waits on a pipe that only they hold. Its command line names neither crosscard nor Python, so
killing those by name spares it. If the pipe closes with no word that all is done, the shell runs this module.
"""

import os
import secrets
import select
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, cast

import psutil

from crosscard.placement import processes

RUN_ID = "CROSSCARD_RUN_ID"
_GRACE_SECONDS = 2.0
_SCRIPT = """
exec 3<&0
while read -r word || exec "$SWEEP_WITH" -m "$SWEEP_MODULE" "$@"; do
    [ "$word" = done ] && exit
    set -- "$@" "$word"
done <&3 &
"""


class Sweeper:
    """The run's end of that pipe. Roles are to be started with `env` added to their environment."""

    def __init__(self, folder: str | None) -> None:
        self.env = {RUN_ID: secrets.token_hex(8)}
        told = {"WITH": sys.executable, "MODULE": __name__, "RUN": self.env[RUN_ID], "FOLDER": folder or ""}
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            env=os.environ | {f"SWEEP_{name}": value for name, value in told.items()},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        shell.wait(10)
        self._words, self._alive = cast(IO[bytes], shell.stdin), cast(IO[bytes], shell.stdout)

    def watch(self, session: int) -> None:
        with suppress(OSError):
            self._words.write(b"%d\n" % session)

    def close(self) -> None:
        """Say that nothing is left, and see the shell out."""
        with self._words, self._alive, suppress(OSError):
            self._words.write(b"done\n")
            select.select([self._alive], [], [], 1)


def _sweep(run: str, sessions: set[int], folder: str) -> None:
    # A daemon leaves its session, and vLLM's process titles overwrite the environment. Few do both.
    def belongs(process: psutil.Process) -> bool:
        with suppress(OSError, psutil.Error):
            return os.getsid(process.pid) in sessions or process.environ().get(RUN_ID) == run
        return False

    found: set[psutil.Process] = set()

    def find() -> list[psutil.Process]:
        for process in filter(belongs, psutil.process_iter()):
            found.update([process, *processes.descendants(process.pid)])
        return [process for process in found if process.is_running() and processes.lives(process)]

    deadline = time.monotonic() + _GRACE_SECONDS
    processes.stop_tree(find, lambda: time.monotonic() < deadline)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(os.environ["SWEEP_RUN"], set(map(int, sys.argv[1:])), os.environ["SWEEP_FOLDER"])
