"""The program that decrypts one lane into a receiver's ring. Its arguments are three descriptors.

`ssl` takes the GIL again for each 16 KiB that it reads. Threads would therefore queue behind each other, and behind a
server that is generating. This process has a GIL to itself, and imports no torch.
"""

import contextlib
import mmap
import os
import select
import socket
import ssl
import struct
import sys
import threading

from crosscard.link.tls import make_context, reason_of

ORDER = struct.Struct("<QQ")
"""The start and the end of the bytes of the ring to fill next."""
DONE, CUT = b".", b"-"
"""The answers to the identity and to each order. Any other is the reason for which TLS failed."""
LONGEST = 4096


def _read(control: socket.socket, lane: socket.socket, ring: memoryview) -> None:
    lane.setblocking(True)
    context = make_context(control.recv(LONGEST).decode(), server_side=True)
    tls = context.wrap_socket(lane, server_side=True, suppress_ragged_eofs=False)
    control.send(DONE)
    while order := control.recv(ORDER.size):
        start, end = ORDER.unpack(order)
        while start < end:
            if not (count := tls.recv_into(ring[start:end])):
                raise ssl.SSLEOFError
            start += count
        control.send(DONE)


def _exit_with(control: socket.socket) -> None:
    """The receiver may die while a read waits for a sender that is frozen."""
    poller = select.poll()
    poller.register(control, select.POLLRDHUP)
    poller.poll()
    os._exit(0)


def main(control_descriptor: int, lane_descriptor: int, ring_descriptor: int) -> None:
    control, lane = socket.socket(fileno=control_descriptor), socket.socket(fileno=lane_descriptor)
    watch = threading.Thread(target=_exit_with, args=[control], daemon=True)
    watch.start()
    try:
        _read(control, lane, memoryview(mmap.mmap(ring_descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)))
    except OSError as error:
        reason = reason_of(error) if isinstance(error, ssl.SSLError) else "eof"
        with contextlib.suppress(OSError):
            control.send(CUT if "eof" in reason or "syscall" in reason else reason.encode())
    watch.join()  # to exit with orders unread would reset the socket, and lose the reason


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
