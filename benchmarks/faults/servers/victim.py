"""A process that follows the state of a sync on all its threads, and can strike itself at a chosen line."""

import os
import sys
import threading
import time

import crosscard

_FOLDER = os.path.dirname(crosscard.__file__) + "/"
_TRACED = tuple(_FOLDER + each for each in ("link/", "model/", "server/", "sync/", "trainer/"))
IDLE = "between syncs"
SILENCE = object()


class Victim:
    """`marks` maps a file, a function and an event to the state that begins there, and those that it may follow."""

    marks = None

    def __init__(self, pipe, blows):
        self.pipe, self.blows = pipe, blows
        self.tracer, self.state, self.catching_up = None, IDLE, False
        self._number, self._striking = None, threading.Lock()

    def arm(self, number=None, point=None, delay=0):
        """Send this process signal `number`, `delay` seconds after the `point`th line that is new to its state."""
        self.state, self.catching_up, self._place = IDLE, False, IDLE
        self._number, self._seen = number, set()

        def tracer(frame, event, _):
            code = frame.f_code
            if self.tracer is not tracer or not code.co_filename.startswith(_TRACED):
                return None
            file = code.co_filename.removeprefix(_FOLDER)
            if event != "line":
                self._mark(file, code.co_name, event)
            elif (
                self.state != IDLE and (line := (self.catching_up, self.state, file, frame.f_lineno)) not in self._seen
            ):
                self._seen.add(line)
                if point and len(self._seen) >= point and self._place == IDLE:
                    self._place = f"{file}:{frame.f_lineno}"
                    if delay:
                        threading.Timer(delay, self.strike).start()
                    else:
                        self.strike()
            return tracer

        self.tracer = tracer

    def follow(self):
        """Trace this thread, if armed."""
        sys.settrace(self.tracer)

    def disarm(self):
        """The number of lines that ran."""
        self.tracer = None
        return len(self._seen)

    def strike(self):
        """Only the first call after `arm` does."""
        with self._striking:
            number, self._number, self.tracer = self._number, None, None
            if number:
                blow = {"state": self.state, "catching_up": self.catching_up, "place": self._place}
                self.blows.send({**blow, "struck": time.monotonic()})
                os.kill(os.getpid(), number)

    def serve(self):
        while (request := self.pipe.recv()) is not None:
            if (answer := getattr(self, request[0])(**request[1])) is not SILENCE:
                self.pipe.send(answer)

    def _mark(self, file, function, event):
        self.catching_up |= function in ("catch_up", "_send_again")
        state, *after = self.marks.get((os.path.basename(file), function, event), [None])
        if state and (not after or self.state in after):
            self.state = state
