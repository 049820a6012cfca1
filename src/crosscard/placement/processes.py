"""Keeps hold of a process tree, so that none of it outlives a run."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10.0
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that daemons stay in our tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def end_with_parent() -> None:
    """Have the kernel end a role whose supervisor is killed."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """The living processes under `pid`, or under this one."""
    try:
        children = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []
    return [process for process in children if lives(process)]


def lives(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has gone looks like a zombie while its other threads still hold the card.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def first_stopped(processes: Iterable[psutil.Process]) -> int | None:
    """The id of one that a signal has stopped. A debugger's stop does not count."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_STOPPED:
                return process.pid
    return None


def reap_orphans(keep: Iterable[int]) -> None:
    """Collect adopted processes that have ended. Those in `keep` are left for their own Popen."""
    kept = set(keep)
    for child in psutil.Process().children():
        if child.pid not in kept:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            process.resume()  # a stopped process would never act on it


def stop_tree(find: Callable[[], list[psutil.Process]], patient: Callable[[], bool]) -> list[int]:
    """Ask what `find` returns to end, wait while `patient`, then kill it. Returns the ids that outlived that."""
    asked: set[psutil.Process] = set()
    while alive := find():
        send(set(alive) - asked, signal.SIGTERM)
        asked.update(alive)
        if not patient():
            break
        time.sleep(0.05)
    deadline = time.monotonic() + _KILL_SECONDS
    while (alive := find()) and time.monotonic() < deadline:
        send(alive, signal.SIGKILL)
        time.sleep(0.05)
    return [process.pid for process in alive]
