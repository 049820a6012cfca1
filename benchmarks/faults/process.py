"""The parent's handle on a player."""

import ctypes
import os
import signal
import time
import traceback
from multiprocessing import Pipe

from benchmarks.faults.player import PATIENCE, Player, check


class Process:
    """A player, forked from this process so that torch is already loaded."""

    pipes = ()

    def __init__(self, kind=Player):
        self.pipe, theirs = Pipe()
        Process.pipes = [*(pipe for pipe in Process.pipes if not pipe.closed), self.pipe]
        self.pid = os.fork()
        if not self.pid:
            status = 0
            try:
                for pipe in Process.pipes:
                    pipe.close()
                player = kind(theirs)
                player.serve()
            except BaseException:
                traceback.print_exc()
                status = 1
            ctypes.pythonapi.Py_Exit(status)  # the interpreter's whole shutdown, without the parent's callers
        theirs.close()

    def tell(self, verb, **arguments):
        self.pipe.send((verb, arguments))

    def answer(self):
        check(self.pipe.poll(PATIENCE), f"process {self.pid} hangs")
        return self.pipe.recv()

    def ask(self, verb, **arguments):
        self.tell(verb, **arguments)
        return self.answer()

    def kill(self):
        if not self.pipe.closed:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pipe.close()

    def status(self):
        """The exit status or signal, if it has ended and is not yet reaped."""
        ended = None if self.pipe.closed else os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and ended.si_status

    def check_exit(self):
        deadline = time.monotonic() + PATIENCE / 3
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            check(time.monotonic() < deadline, f"process {self.pid} cannot exit")
            time.sleep(0.02)
        self.pipe.close()
        check(ended[1] == 0, f"a survivor exited with {os.waitstatus_to_exitcode(ended[1])}")
