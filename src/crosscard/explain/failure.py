"""For a failure with no certain cause: the first real error, the layer that raised it, and what to run next."""

import re

import msgspec
from daachorse import CharwiseDoubleArrayAhoCorasick

from crosscard.explain.passages import Passage, excerpt
from crosscard.explain.signs import load

_FRAME = re.compile(r'File "?([^"]{1,400}?)"?(?:, line |:)\d+(?:,? in (\w+))?')
_EXCEPTION = re.compile(r"(?:[\w<>]+\.){0,12}_?[A-Z][A-Za-z0-9]*[a-z]\w*(?::|\s*$)")
_STANDARD_LIBRARY = re.compile(r"(?i)/lib/(?:python3[\d.]*/)?(?!python3|.*-packages/)|^<")
_HARMLESS = re.compile(r"Warning\b|WARNING|\bINFO\b|\bDEBUG\b|CCL_WARN|\b(?:raise|except) ")
_FRAME_LINES = 8  # How far below its innermost frame an error can stand.
_ECHO, _REAL = 1, 2


class _Layer(msgspec.Struct, forbid_unknown_fields=True):
    probe: str
    error: str | None = None
    frame: str | None = None


class _Failures(msgspec.Struct, forbid_unknown_fields=True):
    real: list[str]
    echoes: list[str]
    levels: list[str]
    checkouts: list[str]
    layers: dict[str, _Layer]


FAILURES = load("failures.yaml", _Failures)
_PACKAGE = re.compile(rf".*-packages/(\w+)|(?:.*/)?({'|'.join(FAILURES.checkouts)})/")
_WORDS = [*FAILURES.real, *FAILURES.echoes, *FAILURES.levels, "File "]
_FINDER = CharwiseDoubleArrayAhoCorasick(_WORDS)


class Unexplained(msgspec.Struct, frozen=True):
    """An error that matches no finding: the layer that raised it, and what to try next."""

    layer: str
    error: str
    """Text from the log. Escape it before showing it."""
    probe: str


class FirstFailure:
    """The first error that the run did not get past, or failing that the first of all."""

    def __init__(self) -> None:
        self.found: Unexplained | None = None
        self.weight = 0
        """More for a real error than for a supervisor's echo of one, and 0 while there is neither."""
        self._position = -1
        self._frame, self._margin, self._lines_left = "", 0, 0

    def read(self, passage: Passage, last_work: int) -> None:
        for number in passage.own_lines:
            if self.weight == _REAL and self._position > last_work:
                return
            line, position = passage.lines[number], passage.offset + passage.starts[number]
            weight, column = self._weigh(line)
            if weight > self.weight or (0 < weight == self.weight and self._position < last_work < position):
                error = excerpt(line, column)
                layer, probe = _layer(error, self._frame)
                self.found, self._position, self.weight = Unexplained(layer, error, probe), position, weight
            if weight == _REAL or not self._lines_left:
                self._frame, self._lines_left = "", 0

    def _weigh(self, line: str) -> tuple[int, int]:
        """The line's weight, and where in it the error stands."""
        self._lines_left = max(0, self._lines_left - bool(line))
        found = {_WORDS[word]: start for start, _, word in _FINDER.find_overlapping(line)[::-1]}
        if "File " in found and (frame := _FRAME.search(line, found["File "], found["File "] + 1000)):
            path = frame[1].replace("\\", "/")
            self._frame = self._frame if _STANDARD_LIBRARY.search(path) else f"{path} {frame[2]}"
            self._margin, self._lines_left = max(0, frame.start() - 2), _FRAME_LINES
            return 0, 0
        real = [start for word, start in found.items() if word in FAILURES.real]
        # Whatever its name, an exception is the line that ends a traceback, back at the margin.
        if self._lines_left and _EXCEPTION.match(line, self._margin) and not line[: self._margin][-1:].isalnum():
            real.append(self._margin)
        found.pop("File ", None)
        column = min(real or found.values(), default=-1)
        if column < 0 or _HARMLESS.search(line, 0, column):
            return 0, 0
        return _REAL if real and found.keys().isdisjoint(FAILURES.echoes) else _ECHO, column


def _layer(error: str, frame: str) -> tuple[str, str]:
    """Only the error's own words, or the frame that raised it, name a layer."""
    for field, text in (("error", error), ("frame", frame)):
        for name, layer in FAILURES.layers.items():
            if (pattern := getattr(layer, field)) and re.search(pattern, text):
                return name, layer.probe
    if package := _PACKAGE.match(frame):
        return package[1] or package[2], FAILURES.layers["package"].probe
    name = "the program" if frame else "unknown"
    return name, FAILURES.layers[name].probe
