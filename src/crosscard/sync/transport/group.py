"""A standalone two-rank process group between the sender and one receiver.

One group for each receiver lets one join, restart or fail without the others. None is registered with
torch.distributed, so the trainer's and vLLM's own groups never notice.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from crosscard.errors import PeerLostError, UsageError
from crosscard.link.address import family_of
from crosscard.link.channel import Channel
from crosscard.link.descriptors import blame_descriptors, need_descriptors
from crosscard.link.waiting import start_daemon
from crosscard.sync.device import Device
from crosscard.sync.messages import TransportName, Welcome

_SENDER, _RECEIVER = 0, 1
_DESCRIPTORS = 32
"""Enough to form a gloo group. Its threads and the store's abort the process if they find none."""

_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()
_stuck: list["_ClosedGroup"] = []
_sweeping = threading.Lock()


def _never_destroy(kept: object) -> None:
    """Keep an object past the end of the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _disown_groups() -> None:
    """In a forked child, destroying a group would wait for threads that only the parent has."""
    global _sweeping
    _never_destroy([*_groups, *_stuck])
    _groups.clear()
    _stuck.clear()
    _sweeping = threading.Lock()  # another thread may have held it


# Nothing cancels gloo's or XCCL's work, and destroying a group waits for it.
_never_destroy(_stuck)
os.register_at_fork(after_in_child=_disown_groups)


def make_backend(transport: TransportName, store: Store, rank: int, host: str, timeout: timedelta) -> Any:
    kind: Any = getattr(dist, {"gloo": "ProcessGroupGloo"}.get(transport, f"ProcessGroup{transport.upper()}"), None)
    if kind is None:
        raise UsageError(f"torch {torch.__version__} was built without {transport}. Use transport 'auto' or 'gloo'.")
    if transport == "gloo":
        options = kind._Options()
        options._devices = [kind.create_device(hostname=host)]  # the interface the peers already talk on
    else:
        options = kind.Options()
    # NCCL's watchdog ends the whole process at its deadline, so ours must come well before.
    options._timeout = timeout if transport == "gloo" else timeout * 10
    return kind(store, rank, 2, options)


class Group:
    """A process group whose calls all have a deadline, and which can be dropped while it hangs."""

    def __init__(self, transport: TransportName, channel: Channel, device: Device) -> None:
        self.transport = transport
        self.on_card = transport != "gloo"
        self.where = device.where if self.on_card else torch.device("cpu")
        # Streams of its own, as an abandoned call never leaves the one that it is on.
        self._channel, self._device = channel, Device(device.where)
        self._timeout = timedelta(seconds=channel.waiter.timeout + 1)  # our own deadline has the better message
        self._backend: Any = None
        self._store: Store | None = None
        self._server: Store | None = None
        self._work: dict[int, Any] = {}
        # Each slot's last work, so that gloo's thread is not left to free it during the interpreter's shutdown.
        self._spent: dict[int, Any] = {}
        self._in_call = False
        _groups.add(self)
        _sweep()
        need_descriptors(_DESCRIPTORS)

    def host(self, host: str) -> None:
        """Invite the receiver, and make the group."""
        listening = socket.create_server((host, 0), family=family_of(host))
        welcome = Welcome(self.transport, host, listening.getsockname()[1], secrets.token_hex(16))
        # Given a socket, the store listens on this address alone.
        with self._failing():
            self._server = TCPStore(
                host, welcome.port, 2, True, self._timeout, wait_for_workers=False, master_listen_fd=listening.detach()
            )
        try:
            # The forming thread gets a client alone, so that dropping the server ends its wait, and the receiver's.
            with self._failing():
                client = TCPStore(host, welcome.port, 2, False, self._timeout)
            self._channel.send(welcome)
            self._form(_SENDER, welcome, host, client)
        except BaseException:
            self._server = None
            raise

    def join(self, welcome: Welcome) -> None:
        own_host = welcome.host if self._channel.local else self._channel.socket.getsockname()[0]
        self._form(_RECEIVER, welcome, own_host, None)

    def _form(self, rank: int, welcome: Welcome, own_host: str, store: Store | None) -> None:
        def form() -> tuple[Store, Any]:
            base = store or TCPStore(welcome.host, welcome.port, 2, False, self._timeout)
            prefixed = PrefixStore(welcome.prefix, base)
            with self._device.current(), self._device.side_stream(None, "forming"):
                backend = make_backend(self.transport, prefixed, rank, own_host, self._timeout)
                # The communicator is made by the first collective, which is where XCCL hangs.
                first = torch.zeros(1, device=self.where)
                backend.broadcast([first]).wait()
                first.item()
            return prefixed, backend

        with self._failing():
            what = f"the first {self.transport} broadcast with {self._channel.peer}"
            self._store, self._backend = self._channel.waiter.in_thread(form, what, self._channel.check_alive)

    def start(self, slot: int, payload: torch.Tensor) -> None:
        """Start one broadcast from the sender. On a card it follows the current stream's work."""
        with self._failing():
            self._work[slot] = self._submit(payload) if self.transport == "xccl" else self._backend.broadcast([payload])

    def _submit(self, payload: torch.Tensor) -> Any:
        """oneCCL can wait for the peer while it only submits work, so this call needs a deadline too."""
        backend, ready = self._backend, self._device.record_event()

        def submit() -> Any:
            with self._device.current(), self._device.side_stream(ready):
                return backend.broadcast([payload])

        self._in_call = True
        what = f"{self._channel.peer} to join an xccl broadcast"
        work = self._channel.waiter.in_thread(submit, what, self._channel.check_alive)
        self._in_call = False
        return work

    def finished(self, slot: int) -> bool:
        work = self._work.get(slot)
        if work is None:
            return True
        if not work.is_completed():
            return False
        if not self.on_card:
            self._spent[slot] = work
        with self._failing():
            self._work.pop(slot).wait()
        return True

    def close(self) -> None:
        """Let go of the group without waiting for it."""
        if self._backend is None:
            return
        work = [*self._work.values(), *self._spent.values()]
        closed = _ClosedGroup(self.transport, self._backend, (self._store, self._server), work, self._in_call)
        self._backend, self._store, self._server, self._work, self._spent = None, None, None, {}, {}
        if self.transport != "nccl":
            with _sweeping:
                _stuck.append(closed)
            _sweep()
        elif closed.busy():
            start_daemon(closed.abort, "crosscard-abort")
        else:
            threading.Thread(target=closed.abort, name="crosscard-abort", daemon=False).start()

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            blame_descriptors(error)
            self._channel.check_alive()
            raise PeerLostError(
                f"The {self.transport} link with {self._channel.peer} failed: {error}. The next sync reconnects."
            ) from error


@dataclass(eq=False)
class _ClosedGroup:
    """A closed group, with the work that keeps its buffers alive."""

    transport: TransportName
    backend: Any
    stores: tuple[Store | None, ...]
    work: list[Any]
    in_call: bool

    def busy(self) -> bool:
        return self.in_call or not all(work.is_completed() for work in self.work)

    def abort(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.backend.abort()
        self.destroy()

    def destroy(self) -> None:
        self.backend, self.stores, self.work = None, (), []


def _sweep() -> None:
    """Destroy the closed groups whose work has ended."""
    with _sweeping:
        idle = [closed for closed in _stuck if not closed.busy()]
        _stuck[:] = [closed for closed in _stuck if closed not in idle]
    for closed in idle:
        if closed.transport == "xccl":  # oneCCL may wait for a peer that has gone
            start_daemon(closed.destroy, "crosscard-destroy")
        else:
            closed.destroy()
