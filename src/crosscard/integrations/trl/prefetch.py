"""One call of a client's `generate`, made early on a thread of its own."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any
from weakref import WeakSet

from crosscard.link.waiting import Waiter
from crosscard.protocol import MAX_TIMEOUT

_CANCEL_SECONDS = 10.0


class Prefetch:
    """`arguments` say which later call it can answer. `connections` are all that the client has open."""

    def __init__(self, call: Callable[[], Any], arguments: object, connections: "WeakSet[Any]") -> None:
        self.arguments, self._connections = arguments, connections
        self._future: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, args=(call,), name="crosscard-generate", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """The request has a deadline of its own."""
        wait([self._future], MAX_TIMEOUT)

    def result(self) -> Any:
        return self._future.result(MAX_TIMEOUT)

    def cancel(self) -> None:
        """Hang up, on which the server drops the request."""

        def ended() -> bool:
            for connection in list(self._connections) if self._thread.is_alive() else ():
                with contextlib.suppress(AttributeError, OSError):  # it is not open
                    connection.sock.shutdown(socket.SHUT_RDWR)
            return not self._thread.is_alive()

        Waiter(_CANCEL_SECONDS).until(ended, "the next batch's request to end")

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self._future.set_result(call())
        except BaseException as error:
            self._future.set_exception(error)


def track_connections(session: Any) -> "WeakSet[Any]":
    """The connections that a `requests.Session` makes from now on. It has no way to end a call from another thread."""
    made: WeakSet[Any] = WeakSet()

    def tracking(pool: Any) -> type:
        def new_connection(self: Any) -> Any:
            made.add(connection := pool._new_conn(self))
            return connection

        return type(pool.__name__, (pool,), {"_new_conn": new_connection})

    for manager in {adapter.poolmanager for adapter in session.adapters.values()}:
        manager.clear()
        manager.pool_classes_by_scheme = {name: tracking(each) for name, each in manager.pool_classes_by_scheme.items()}
    return made
