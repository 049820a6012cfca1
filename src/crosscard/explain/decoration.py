"""Takes off what launchers, loggers and log collectors add to a program's output."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec
from rich.ansi import re_ansi

# Where Docker, journald, cloud collectors and Python's JSON loggers keep the text.
_TEXT_KEYS = re.compile(r"(?i)log|m(?:essage|sg)|text(?:payload)?|line|body|event|err(?:or)?|exc.*|stack.*|traceback")
_RECORD = re.compile(r'\{ ?"[^\n]*')
# The ways in which a colour's escape gets written out as text. Pasting often drops it and leaves the rest.
_WRITTEN_ESCAPE = re.compile(
    r"""(?: \\{1,4}(?:u001[bB]|x1[bB]|033|e) | \^\[ | \#033 | &\#27; | <0x1[bB]> | <?ESC>? | [\u241b\ufffd\u2190] )
        \[ (?= [0-9;?]{0,40} [A-Za-z] )
      | \[ (?= \d{1,3} (?:;\d{1,3}){0,12} m (?!(?:s|in)?\]) )""",
    re.VERBOSE,
)
_MAY_HAVE_COLOUR = re.compile(r"\[[0-9;?]{0,40}[mK]|\[[0-9?]{1,4}[A-Jhl]")
_WRITTEN_BREAK = re.compile(r"\\[nr](?![a-z][\w.-]{0,40}\\[a-mo-qs-z_])|#012")  # but not a folder in a Windows path
# Ray's count of duplicates, and the source that rich's logger puts at the right of a message's first line.
_RAY_SUFFIX = re.compile(r"\[repeated \d{1,9}x across cluster\](?: \(Ray deduplicates[^\n]{0,400})?")
_SOURCE_SUFFIX = re.compile(r"(?m) [\w-]{1,60}\.py:\d{1,6} *$")
_MAY_HAVE_SOURCE = re.compile(r"(?m)\.py:\d{1,6} *$")
_LABEL_END = re.compile(r"[:|>)\]@](?= )")
_LABEL_CHARS = 80
_SAMPLE_LINES = 200
_NUMBER = re.compile(r"\d+")


def plain(text: str) -> str:
    """`text` without JSON records, colour or suffixes. Each slow search runs only where a quick one finds cause."""
    # Log rotation leaves runs of NUL, and a web page no-break spaces.
    text = _without_colour(_RECORD.sub(_unwrap, text.replace("\0", "").replace("\xa0", " ")))
    if _MAY_HAVE_COLOUR.search(text):
        text = _without_colour(_WRITTEN_ESCAPE.sub("\x1b[", text))
    if "\\" in text or "#012" in text:
        text = _WRITTEN_BREAK.sub("\n", text)
    # Progress bars end their lines with a bare CR.
    text = _RAY_SUFFIX.sub("", text.replace("\r", "\n"))
    return _SOURCE_SUFFIX.sub("", text) if _MAY_HAVE_SOURCE.search(text) else text


def _without_colour(text: str) -> str:
    # Cut where each link or title opens, or rich would search from every unclosed one to the end of the line.
    first, *rest = text.split("\x1b]")
    return "".join(re_ansi.sub("", part) for part in (first, *("\x1b]" + each for each in rest)))


def shared_prefix(text: str) -> re.Pattern[str] | None:
    """The label that starts every line of `text`, but for its numbers, as srun and pdsh put one there."""
    lines = [line for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if line.strip()]
    if len(lines) < 2:
        return None
    for end in reversed([match.end() for match in _LABEL_END.finditer(lines[0], 0, _LABEL_CHARS)]):
        parts = _NUMBER.split(lines[0][:end].strip())
        prefix = re.compile(r"(?m)^ *" + r" *\d{1,20}".join(re.escape(part.rstrip()) for part in parts) + " ")
        if all(prefix.match(line + " ") for line in lines):
            return prefix
    return None


def unframe(lines: Sequence[str]) -> str:
    """`lines` as one, without the words that the first two both start or end with, whatever launcher added them."""
    rows = [line.split() for line in lines]
    if len(rows) < 2:
        return " ".join(lines)
    first, second = ([_NUMBER.sub("0", word) for word in row] for row in rows[:2])
    before, after = _shared(first, second), _shared(first[::-1], second[::-1])
    return " ".join(word for row in rows for word in row[before : len(row) - after])


def _shared(first: list[str], second: list[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _unwrap(record: re.Match[str]) -> str:
    fields = record[0][: record[0].rfind("}") + 1]
    try:
        return "\n".join(_texts(msgspec.json.decode(fields), wanted=False)).removesuffix("\n") or record[0]
    except (ValueError, RecursionError):
        return record[0]


def _texts(value: Any, wanted: bool) -> list[str]:
    if isinstance(value, dict):
        return [text for key, each in value.items() for text in _texts(each, wanted or bool(_TEXT_KEYS.fullmatch(key)))]
    if isinstance(value, list):
        if wanted and all(type(each) is int for each in value):  # journald's form for text with colour in it
            return [bytes(value).decode(errors="replace")]
        return [text for each in value for text in _texts(each, wanted)]
    return [_RECORD.sub(_unwrap, value)] if wanted and isinstance(value, str) else []
