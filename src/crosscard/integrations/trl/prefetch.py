"""One call of a client's `generate`, made early on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from crosscard.integrations.trl.sockets import Sockets
from crosscard.link.waiting import Waiter
from crosscard.protocol import MAX_TIMEOUT

_CANCEL_SECONDS = 10.0


class Prefetch:
    """`arguments` say which later call it can answer. `sockets` are the client's."""

    def __init__(self, call: Callable[[], Any], arguments: object, sockets: Sockets) -> None:
        self.arguments, self._sockets = arguments, sockets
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
            if self._thread.is_alive():
                self._sockets.hang_up()
            return not self._thread.is_alive()

        Waiter(_CANCEL_SECONDS).until(ended, "the next batch's request to end")

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self._future.set_result(call())
        except BaseException as error:
            self._future.set_exception(error)
