import re
import textwrap
import tracemalloc
from importlib.resources import files

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from crosscard.explain import explain_lines, explain_logs
from crosscard.explain.catalogue import CATALOGUE
from crosscard.explain.passages import BLOCK, flatten
from crosscard.explain.sightings import CONTEXT, SIGNS
from crosscard.explain.signs import spellings
from tests.explain.cases import CASES
from tests.explain.lines import BAR, BARE_OOM, IN_LOADER, MASK, NO_RESOURCES, NO_XPU, RESET, STEP, SYNCING, ids, oom

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
STARTS = [next(spellings(line))[0].decode() for _, sign in SIGNS for line in sign.says.splitlines()]
FILLER = "(APIServer pid=420) INFO 09-02 07:46:03 [loggers.py:1] Running: 0 reqs, Waiting: 0 reqs\n"
PREFIXES = [
    "",
    "[server] ",
    "trainer | ",
    "[rank3]: ",
    "vllm-1  | ",
    "> ",
    "[1,0]<stderr>:",
    "2026-10-03T14:20:07.123456789Z stderr F ",
    "E0214 19:31:43.118000 190 torch/distributed/api.py:874] ",
    "2026-10-03 14:20:07,123 - trainer - ERROR - ",
    "│ ",
    "2026-10-03T14:20:07.123456789Z ",
    "Oct  3 14:20:07 box python3[811]: ",
    "\x1b[36m(Trainer pid=77, ip=10.0.0.2)\x1b[0m ",
    "[server] \x1b[1;36m(EngineCore_DP0 pid=731)\x1b[0;0m ERROR 04-09 10:02:18 [core.py:936] ",
]


@pytest.mark.parametrize(("text", "expected"), CASES, ids=lambda value: "+".join(value) if type(value) is list else "")
def test_log_gives_its_findings(text, expected):
    findings = explain_lines(text.splitlines())
    assert [found.id for found in findings] == expected
    for found in findings:
        assert found.evidence
        assert all(line in text for line in found.evidence)


@seeded
@given(
    case=st.sampled_from(CASES),
    prefix=st.sampled_from(PREFIXES),
    width=st.integers(60, 200),
    by_word=st.booleans(),
    end=st.sampled_from(["\n", "\r\n", "\r", "\x1b[0m\n", "\n\n"]),
)
def test_prefixes_colour_and_wrapping_change_nothing(case, prefix, width, by_word, end):
    text, expected = case
    wrap = (lambda line: textwrap.wrap(line, width)) if by_word else re.compile(f".{{1,{width}}}").findall
    assert ids("".join(prefix + piece + end for line in text.splitlines() for piece in wrap(line))) == expected


@seeded
@given(st.lists(st.text(max_size=20) | st.sampled_from(STARTS), max_size=12))
def test_any_text_gives_well_formed_findings(pieces):
    for found in explain_lines(["".join(pieces)]):
        assert found.id in CATALOGUE
        assert found.evidence


@seeded
@given(st.lists(st.text("0123456789.,-e ", max_size=30) | st.just("9" * 400), min_size=3, max_size=3))
def test_any_figures_give_at_most_one_memory_finding(figures):
    assert ids(oom(*(f"{figure} GiB" for figure in figures))) in (
        [],
        ["false-oom"],
        ["true-oom"],
        ["single-alloc-limit"],
    )


@pytest.mark.parametrize("before", [1, 3, 5])
def test_message_across_a_block_boundary(before):
    pieces = textwrap.wrap(oom("24.00 GiB"), 30)
    padding = "." * (BLOCK - sum(map(len, pieces[:before])))
    (found,) = explain_lines([padding, *pieces, padding])
    assert found.id == "true-oom"
    assert "24.00 GiB" in " ".join(found.evidence)


def test_work_long_after_a_warning_clears_it():
    quiet = FILLER * (2 * BLOCK // len(FILLER))
    assert ids(MASK + quiet) == ["mask-hides-peer"]
    assert ids(MASK + quiet + STEP) == []


def test_setting_across_a_block_boundary():
    error = IN_LOADER + "RuntimeError: start (0) + length (896) exceeds dimension size (1)."
    assert [found.id for found in explain_lines(["." * BLOCK + SYNCING, error])] == ["sync-shape-mismatch"]


def test_evidence_from_an_endless_line_is_short_and_holds_the_message():
    (found,) = explain_lines(["a b " * BLOCK + NO_XPU.strip() + " c" * BLOCK])
    (line,) = found.evidence
    assert "No XPU devices" in line
    assert len(line) <= 600


def test_memory_does_not_grow_with_the_log():
    def peak(blocks):
        block = (FILLER * 20 + NO_XPU) * (BLOCK // len(FILLER) // 20)
        tracemalloc.start()
        try:
            assert len(explain_lines(block + str(n) for n in range(blocks))) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < 1.5 * peak(4)


def test_no_pattern_has_an_unbounded_repeat():
    """One would make the time quadratic on a log that repeats the start of a message."""
    assert [sign.then for _, sign in SIGNS if re.search(r"(?<!\\)[*+]|,\}", sign.then)] == []


def test_each_message_is_in_a_log_of_its_finding():
    def shown(id, line, then):
        flat = b"\0".join(flatten(text) for text, expected in CASES if id in expected)
        return any(re.search(pattern, flat) for start, pattern in spellings(line, then) if start in flat)

    lines = [(id, line, s.then) for id, entry in CATALOGUE.items() for s in entry.signs for line in s.says.splitlines()]
    assert [each for each in lines if not shown(*each)] == []


def test_the_data_needs_no_libyaml():
    """PyYAML's own parser, which some builds have alone, is the stricter."""
    paths = [path for path in files("crosscard.explain").iterdir() if path.name.endswith(".yaml")]
    assert [type(yaml.safe_load(path.read_text())) for path in paths] == [dict] * 3


def test_each_name_in_the_data_is_defined():
    clues = {clue for _, sign in SIGNS for clue in (*sign.needs, *sign.unless, *sign.until)}
    assert clues <= CONTEXT.clues.keys()
    assert {each for _, sign in SIGNS for each in sign.where if isinstance(each, str)} == CONTEXT.settings.keys()
    assert {id for entry in CATALOGUE.values() for id in entry.explains} <= CATALOGUE.keys()


def test_a_cause_in_one_log_outranks_a_symptom_in_another_and_quotes_it():
    (found,) = explain_logs({"server": [NO_RESOURCES], "dmesg": [RESET]}).findings
    assert (found.id, found.evidence) == ("device-lost", ("dmesg: " + RESET.strip(), "server: " + NO_RESOURCES.strip()))


def test_remedy_follows_the_reason_a_card_is_missing():
    assert explain_lines([NO_XPU, BAR])[0].remedy.startswith("Turn on Resizable BAR")


def test_an_error_without_figures_is_called_a_guess():
    assert "probably" in explain_lines(["devices: 2", BARE_OOM])[0].cause
    assert "probably" not in explain_lines([oom("2.00 MiB")])[0].cause
