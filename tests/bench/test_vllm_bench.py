import json
import sys
from subprocess import run

import msgspec
import pytest
import torch

from crosscard import Report
from crosscard.bench import show, suites
from crosscard.bench.rows import Result, Results, Task, compare
from crosscard.bench.runner import Bench
from crosscard.bench.vllm.model import groups_for
from crosscard.cards import Card, Inventory
from tests.commands import crosscard
from tests.vllm import serving


@pytest.mark.vllm
@pytest.mark.timeout(900)
@pytest.mark.wide
def test_the_whole_sync_is_timed_through_a_real_server(capsys):
    command = [sys.executable, "-m", "crosscard", "bench", "--vllm", "--device", "cpu", "--size", "0.004", "--json"]
    command += ["--repeats", "1", "--only", "gloo,auto-1,async-1,continue-1", "--server-flags=--enforce-eager"]
    done = run(command, env=serving.environment(VLLM_CPU_KVCACHE_SPACE=None), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gloo, delta, background, busy = json.loads(done.stdout)["rows"]
    assert delta["against"]["gloo"] == pytest.approx(gloo["seconds"] / delta["seconds"])
    assert delta["report"]["changed"] == pytest.approx(0.01, rel=0.1)
    assert 0 < delta["pause_seconds"] < delta["seconds"]
    assert 0 < background["held_seconds"] < background["seconds"]
    assert busy["stall_seconds"] is not None
    assert busy["against"] == {}  # which ran with no requests
    show.print_table(msgspec.json.decode(done.stdout, type=Results))
    assert "--enforce-eager" in capsys.readouterr().out


def test_the_default_model_is_qwen_1_5b():
    shapes = [shape for group in groups_for(3.09e9) for shape in group.values()]
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (338, 1_543_714_304)


@pytest.fixture
def planned(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(suites, "vllm_release", lambda: (0, 31))
    return lambda suite, device="cuda": suites.SUITES[suite].rows(Task(suite, device, 1e9, 1, 1), True)


def test_each_ratio_is_to_the_quickest_baseline_under_the_same_load(planned):
    seconds = {"gloo": 100, "ipc": 30, "ipc-packed": 20, "ipc-whole": None, "busy-ipc": 60, "auto-1": 2, "busy-1": 3}
    results = [Result(key, key, each) for key, each in seconds.items()]
    compare(planned("vllm"), results)
    assert [each.against for each in results[-2:]] == [{"gloo": 50, "ipc": 10}, {"ipc": 20}]


def test_an_adapter_is_set_against_the_file_and_a_merge_against_dense(planned, capsys):
    rows, seconds = planned("lora"), {"file": 12, "adapter": 1, "dense": 8, "merge": 2}
    results = [Result(row.key, row.label, seconds[row.key], extra_card_bytes=50 * seconds[row.key]) for row in rows]
    compare(rows, results)
    assert [each.against for each in results] == [{}, {"file": 12}, {}, {"dense": 4}]
    show.print_table(Results("lora", "cuda", ["H100"], "2.13", 1000, 1, results, vllm="0.31"))
    assert "crosscard, adapter 1,000.0 12.0x 5.0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("suite", [name for name, suite in suites.SUITES.items() if suite.timed == "Sync"])
def test_every_row_takes_one_line_at_80_columns(suite, planned, capsys):
    report = Report(1, "delta", 30_000_000_000, 1.0, stages=dict.fromkeys(["encode", "download", "upload"], 1.0))
    against = dict.fromkeys(["gloo", "ipc", "file", "dense"], 999)
    rows = [Result(row.key, row.label, 12, [], report, against, 12, 12, 12, 4.2, 1, 1) for row in planned(suite)]
    show.print_table(Results(suite, "cuda", ["H100"], "2.13", 1, 1, rows))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    for row in rows:
        assert any(line.startswith(row.label) and "12,000.0" in line for line in lines), row.label


def test_each_process_sees_one_card_but_for_the_cards_own_collective(planned, tmp_path):
    cards = tuple(Card(at, "B580", str(at), device="xpu", index=at) for at in range(2))
    bench = Bench(Task("transport", "xpu", 1e9, 1, 1), Inventory("xpu", cards), [])
    rows, seen = {row.key: row for row in planned("transport", "xpu")}, {}
    for key in "dense", "over-xccl":
        roles = json.loads(crosscard(*bench.command([rows[key]], tmp_path)[3:], "--dry-run", "--json").out)["roles"]
        env = [roles[name]["env"] for name in ("trainer", "server")]
        seen[key] = [(each.get("ZE_AFFINITY_MASK"), each.get("VLLM_XPU_DEVICE_OFFSET")) for each in env]
    assert seen == {"dense": [("0", None), ("1", None)], "over-xccl": [(None, None), (None, "1")]}


@pytest.mark.parametrize(
    "options",
    [
        ["--server-flags=--enforce-eager"],
        ["--vllm", "--receivers=2"],
        ["--lora"],
        ["--vllm", "--grpo"],
        ["--grpo", "--receivers=2"],
    ],
)
def test_options_that_do_not_go_together_are_named(options):
    done = crosscard("bench", *options)
    assert done.status == 2
    assert options[-1].split("=")[0] in done.err
