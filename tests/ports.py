"""Test runs may go side by side, and a server binds its port long after it is chosen.

So ports go in turn, through a file, from a range that neither Linux nor crosscard hands out.
"""

import fcntl
import os
import socket
from contextlib import suppress

PORTS = range(25000, 29000)


def free_port():
    with open(f"/tmp/crosscard_test_ports_{os.getuid()}", "ab", buffering=0) as turns:
        fcntl.flock(turns, fcntl.LOCK_EX)
        for _ in PORTS:
            turns.write(b".")
            port = PORTS[turns.tell() % len(PORTS)]
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
    raise AssertionError(f"no port in {PORTS} is free")
