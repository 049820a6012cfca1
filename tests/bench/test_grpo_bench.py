import json
import os
import sys
from itertools import islice
from subprocess import run
from types import SimpleNamespace

import msgspec
import pytest
import torch

from crosscard.bench import show
from crosscard.bench.grpo import command, timelines
from crosscard.bench.grpo.model import config_for, groups_for
from crosscard.bench.grpo.recorder import Recorder
from crosscard.bench.grpo.rig import GrpoRig, Turn
from crosscard.bench.grpo.tokenizer import save_tokenizer, words
from crosscard.bench.rows import Result, Results, Step, Task, compare
from crosscard.bench.runner import Bench
from crosscard.bench.suites import SUITES
from tests.commands import crosscard
from tests.vllm import serving

TASK = Task("grpo", "cpu", 4e6, 1, 1)
ROWS = {row.key: row for row in SUITES["grpo"].rows(TASK, False)}


@pytest.mark.vllm
@pytest.mark.timeout(900)
@pytest.mark.wide
def test_real_steps_run_in_turn_and_at_once():
    line = [sys.executable, "-m", "crosscard", "bench", "--grpo", "--device", "cpu", "--size", "0.001"]
    line += ["--repeats", "2", "--only", "in-turn-1:3,overlapped-1:3", "--server-flags=--enforce-eager", "--json"]
    done = run(line, env=serving.environment(VLLM_CPU_KVCACHE_SPACE=None), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_turn, overlapped = msgspec.json.decode(done.stdout, type=Results).rows
    assert overlapped.against == {"in-turn": pytest.approx(in_turn.seconds / overlapped.seconds)}
    assert overlapped.step.completion_tokens == in_turn.step.completion_tokens
    assert at_once(in_turn.step) == 0 < at_once(overlapped.step)
    assert [len(row.step.spans["syncing"]) for row in (in_turn, overlapped)] == [2, 2]


def at_once(step):
    pairs = ((one, other) for one in step.spans["generating"] for other in step.spans["training"])
    return sum(max(0, min(one[1], other[1]) - max(one[0], other[0])) for one, other in pairs)


def result(key, seconds, generating, training, /, **spans):
    spans = {"generating": [], "training": [], "syncing": []} | spans
    step = Step(4, 100, 28, generating, training, 0.01, generating / seconds, training / seconds, spans)
    return Result(key, ROWS[key].label, seconds, [seconds], step=step)


def test_a_row_is_set_against_those_of_its_own_balance():
    results = [result("in-turn-1:1", 2, 1, 1), result("in-turn-3:1", 4, 3, 1), result("colocated-3:1", 6.6, 3, 1)]
    results += [result("overlapped-3:1", 3.3, 3.2, 1), result("overlapped-1:3", 1, 1, 1)]
    compare(list(ROWS.values()), results)
    assert results[3].against == pytest.approx({"in-turn": 4 / 3.3, "colocated": 2})
    assert [each.over_longer for each in results] == [None, None, None, pytest.approx(1.1), None]


def test_the_table_and_the_timelines_fit_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [
        result("in-turn-1:1", 80, 40, 40, generating=[(0, 40)], training=[(40, 80)]),
        result("overlapped-1:1", 64, 60, 32, syncing=[(0, 0.01)], generating=[(1, 61)], training=[(1, 33)]),
        Result("colocated-1:1", "1:1, colocated", error="no room"),
    ]
    compare(list(ROWS.values()), rows)
    show.print_table(results := Results("grpo", "cpu", ["2 CPU cores"], "2.13", 12_000_000, 338, rows, vllm="0.31"))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert "1:1, overlapped 0.016 1.25x 60.00 32.00 0.010 1.88 94, 50 1.60x" in [" ".join(x.split()) for x in lines]
    assert "colocated-1:1 did not run: no room" in lines
    lanes = [line.split()[1] for line in timelines.as_text(results) if line.startswith("  ")]
    assert lanes == ["G" * 40 + "." * 24, "." * 40 + "T" * 24, "|" + "G" * 60 + "...", "|" + "T" * 32 + "." * 31]
    show.draw_chart(results, tmp_path / "chart.svg")
    assert "Server, 94% busy" in (tmp_path / "chart.svg").read_text()


def test_training_is_the_time_that_no_call_holds_the_trainer():
    recorder = Recorder(SimpleNamespace(vllm_generation=None))
    recorder._spans |= {"held": [(1, 2), (11, 13), (13, 14), (21, 22)], "generating": [(2, 12), (14, 21)]}
    assert recorder.spans(10, 20) == {"generating": [(0, 2), (4, 10)], "training": [(0, 1), (4, 10)], "syncing": []}


def turn(steps, generating):
    """Each step generates, and then trains for a second."""
    starts = [step * (generating + 1) for step in range(steps)]
    spans = {"generating": [(at, at + generating) for at in starts], "syncing": []}
    return Turn(
        [generating + 1] * steps, spans | {"training": [(at + generating, at + generating + 1) for at in starts]}
    )


def test_the_rows_of_a_balance_take_turns():
    rows, calls = [ROWS["in-turn-3:1"], ROWS["overlapped-3:1"], ROWS["in-turn-1:1"]], []
    rig = GrpoRig(Task("grpo", "cpu", 4e6, 11, 1, rows=rows, completions=[(3.0, 90)]), torch.device("cpu"), 0)
    rig._train = lambda *call: calls.append(call) or turn(call[2], 3)
    step = [rig.measure(row) for row in rows[:2]][1].step
    assert calls == [(method, 90, steps) for steps in (5, 6) for method in ("in-turn", "overlapped")]
    assert (step.generating_seconds, step.training_seconds, step.server_busy, step.trainer_busy) == (3, 1, 0.75, 0.25)
    assert step.spans["training"] == [(end - 1, end) for end in range(4, 45, 4)]


@pytest.mark.parametrize(("key", "each_token", "length"), [("1:1", 0.02, 50), ("1:3", 0.02, 17), ("3:1", 0.001, 511)])
def test_the_completion_is_fitted_to_the_balance_as_far_as_it_can_be(key, each_token, length):
    rig = GrpoRig(TASK, torch.device("cpu"), 0)
    rig._train = lambda _, tokens, steps: turn(steps, tokens * each_token)
    assert rig._calibrate(ROWS[f"overlapped-{key}"]) == length


@pytest.mark.parametrize(("nbytes", "layers"), [(1e6, 1), (4e6, 4), (3.09e9, 28)])
def test_the_size_that_is_shown_is_the_models(nbytes, layers):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_for(nbytes)))
    assert model.config.num_hidden_layers == layers
    shown = {name: shape for group in groups_for(nbytes) for name, shape in group.items()}
    assert shown == {name: each.shape for name, each in model.named_parameters()}


def test_each_word_of_the_tokenizer_is_one_token(tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "config.json").write_text(json.dumps(config_for(4e6)))
    save_tokenizer(tmp_path, 1000)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), "".join(f" {word}" for word in islice(words(), 972))
    assert tokenizer.encode(text) == list(range(28, len(tokenizer))) == list(range(28, 1000))
    assert tokenizer.decode(range(28, 1000)) == text


@pytest.mark.parametrize(
    ("siblings", "cores"),
    [(["0,2", "1,3", "0,2", "1,3"], ([0, 2], [1, 3])), (["0", "1", "2"], ([0], [2])), (["0"], ([0], [0]))],
)
def test_the_roles_get_equal_cores_and_split_none(siblings, cores, tmp_path, monkeypatch):
    for cpu, text in enumerate(siblings):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(text)
    monkeypatch.setattr(command, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(len(siblings))))
    assert command.cores_of_roles() == cores


def test_each_role_is_pinned_and_a_colocated_trainer_has_the_cores_of_both(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "cores_of_roles", lambda: ([0, 2], [1, 3]))

    def cores(key):
        line = Bench(TASK, None, []).command([ROWS[key]], tmp_path)[3:]
        roles = json.loads(crosscard(*line, "--dry-run", "--json").out)["roles"]
        return {name: (role["command"][2], role["env"]["OMP_NUM_THREADS"]) for name, role in roles.items()}

    assert cores("in-turn-1:1") == {"trainer": ("0,2", "2"), "server": ("1,3", "2")}
    assert cores("colocated-1:1") == {"trainer": ("0,1,2,3", "4")}
