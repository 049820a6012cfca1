"""The sockets of a `requests.Session`, which by itself has no way to end a call from another thread."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from crosscard.errors import CrosscardError

_LOOK_SECONDS = 1.0


class Sockets:
    """It knows those that are opened from now on."""

    def __init__(self, session: Any) -> None:
        self._connections: WeakSet[Any] = WeakSet()
        self._looking = threading.Lock()
        for manager in {adapter.poolmanager for adapter in session.adapters.values()}:
            manager.clear()
            pools = manager.pool_classes_by_scheme
            manager.pool_classes_by_scheme = {scheme: self._tracking(pool) for scheme, pool in pools.items()}

    def hang_up(self) -> None:
        """Each call fails, and the server drops its request."""
        for connection in list(self._connections):
            with suppress(AttributeError, OSError):  # it is not open
                connection.sock.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def while_alive(self, look: Callable[[], object]) -> Iterator[None]:
        """Hang up if `look` fails. A batch may take hours, but vLLM never answers once it is frozen or half dead."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_LOOK_SECONDS):
                if not self._looking.acquire(blocking=False):  # one look serves all the calls
                    continue
                try:
                    look()
                except CrosscardError:
                    if not ended.is_set():
                        self.hang_up()
                finally:
                    self._looking.release()

        threading.Thread(target=watch, name="crosscard-watch", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _tracking(self, pool: Any) -> type:
        def new_connection(instance: Any) -> Any:
            self._connections.add(connection := pool._new_conn(instance))
            return connection

        return type(pool.__name__, (pool,), {"_new_conn": new_connection})
