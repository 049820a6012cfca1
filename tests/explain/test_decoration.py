"""A log gives the same findings however it was collected."""

import io
import json
import logging
import textwrap

import pytest
from rich.console import Console
from rich.logging import RichHandler
from rich.panel import Panel

from crosscard.explain import explain_logs
from tests.explain.cases import LOGS
from tests.explain.lines import IN_LOADER, STARTING, SYNCING, ids, oom

FULL = oom("512.00 MiB", total="23.91 GiB", free="57.00 MiB", held="9.10 GiB")
ASSERTION = IN_LOADER + "    assert param_data.shape == loaded_weight.shape\nAssertionError\n"
CASES = [
    *LOGS,
    (FULL, ["true-oom"]),
    (SYNCING + ASSERTION, ["sync-shape-mismatch"]),
    (STARTING + ASSERTION, []),
]


def each_line(change):
    return lambda text: "\n".join(map(change, text.splitlines()))


def coloured(escape):
    return each_line(lambda line: " ".join(f"{escape}[1;31m{word}{escape}[0m" for word in line.split(" ")))


def logged_by_rich(text):
    console = Console(file=io.StringIO(), width=100, force_terminal=True)
    handler = RichHandler(console=console)
    for line in text.splitlines():
        handler.emit(logging.LogRecord("train", logging.ERROR, "train.py", 88, line, None, None))
    return console.file.getvalue()


def boxed(text):
    console = Console(file=io.StringIO(), width=70, markup=False)
    console.print(Panel(text))
    return console.file.getvalue()


COLOURED = coloured("\x1b")
FORMS = {
    "docker": lambda text: each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}))(COLOURED(text)),
    "journald": lambda text: each_line(lambda line: json.dumps({"MESSAGE": list(line.encode())}))(COLOURED(text)),
    "json logger": lambda text: json.dumps({"level": "ERROR", "message": "failed", "exc_info": text}),
    "json in json": lambda text: json.dumps({"log": json.dumps({"msg": COLOURED(text)})}),
    "json cut short": lambda text: json.dumps({"log": COLOURED(text)})[:-2],
    "notebook": lambda text: json.dumps({"traceback": COLOURED(text).splitlines()}, indent=1),
    "repr": lambda text: repr(COLOURED(text)),
    **{f"colour as {escape!r}": coloured(escape) for escape in (r"\033", r"\e", "^[", "#033", "ESC", "\u241b", "")},
    "web page": lambda text: text.replace(" ", "\xa0"),
    "rich": logged_by_rich,
    "box": boxed,
    "ascii box": lambda text: boxed(text).replace("│", "|"),
    "ray": each_line("(Actor pid=8) {} [repeated 3x across cluster]".format),
    "srun": lambda text: each_line(" 12: {}".format)(boxed(text)),
    "pdsh": lambda text: each_line("gpu-node-3: {}".format)(logged_by_rich(text)),
    "unknown launcher": each_line("job 7 on gpu-node @ {} << host=a task 3".format),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_changes_nothing(form):
    assert [ids(FORMS[form](text)) for text, _ in CASES] == [expected for _, expected in CASES]


@pytest.mark.parametrize("frame", ["{1} {0}", "task {1}: {0}", "node-a rank {1} {0} (sent {1})", "{0} {1}"])
@pytest.mark.parametrize(("text", "expected"), [(FULL, "true-oom"), (oom("2.00 MiB"), "false-oom")])
def test_figures_survive_wrapping_under_an_unknown_launcher(frame, text, expected):
    for width in range(46, 200, 3):
        pieces = textwrap.wrap(text, width)
        assert ids("\n".join(frame.format(piece, 8 + n) for n, piece in enumerate(pieces))) == [expected], width


def test_an_unclosed_record_is_read_once():
    """Trying again from each brace would take hours, and meet the suite's time limit."""
    assert ids('{"a' * 1_000_000 + FULL) == ["true-oom"]


@pytest.mark.parametrize("change", [COLOURED, coloured("^["), coloured(""), FORMS["web page"]])
def test_a_failure_is_quoted_as_plain_text(change):
    line = "Segmentation fault (core dumped)"
    assert explain_logs({"": [change(line)]}).unexplained.error == line


def test_unclosed_links_are_read_once():
    assert ids("\x1b]" * 300_000 + FULL) == ["true-oom"]


def test_a_full_card_is_never_called_false_whatever_is_lost():
    for start in range(len(FULL)):
        for damaged in (FULL[:start], FULL[:start] + " <...> " + FULL[start + 9 :]):
            assert ids("devices: 2\n" + damaged) in ([], ["true-oom"]), damaged
