import json
import sys
from subprocess import run

import msgspec
import pytest
import torch

from crosscard.bench import show
from crosscard.bench.rows import Result as MovedResult
from crosscard.bench.rows import Results as MovedResults
from crosscard.bench.rows import rows_for as transport_rows
from crosscard.bench.vllm import rows
from crosscard.bench.vllm import show as server_show
from crosscard.bench.vllm.model import groups_for
from crosscard.sync.report import Report
from tests.commands import crosscard
from tests.vllm import serving


@pytest.mark.vllm
@pytest.mark.timeout(900)
def test_the_whole_sync_is_timed_through_a_real_server(capsys):
    command = [sys.executable, "-m", "crosscard", "bench", "--vllm", "--device", "cpu", "--size", "0.004", "--json"]
    command += ["--repeats", "1", "--only", "gloo,auto-1,async-1,continue-1", "--server-flags=--enforce-eager"]
    done = run(command, env=serving.environment(VLLM_CPU_KVCACHE_SPACE=None), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gloo, delta, background, busy = json.loads(done.stdout)["rows"]
    assert delta["against_gloo"] == pytest.approx(gloo["seconds"] / delta["seconds"])
    assert delta["report"]["changed"] == pytest.approx(0.01, rel=0.1)
    assert 0 < delta["pause_seconds"] < delta["seconds"]
    assert 0 < background["held_seconds"] < background["seconds"]
    assert busy["stall_seconds"] is not None
    assert busy["against_gloo"] is None  # which ran with no requests
    server_show.print_table(msgspec.json.decode(done.stdout, type=rows.Results))
    assert "--enforce-eager" in capsys.readouterr().out


def test_the_default_model_is_qwen_1_5b():
    shapes = [shape for group in groups_for(3.09e9) for shape in group.values()]
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (338, 1_543_714_304)


def test_each_ratio_is_to_the_quickest_baseline_under_the_same_load(monkeypatch):
    monkeypatch.setattr(rows, "vllm_release", lambda: (0, 31))
    planned = rows.rows_for("cuda", 1e9)
    seconds = {"gloo": 100, "ipc": 30, "ipc-packed": 20, "busy-ipc": 60, "auto-1": 2, "busy-1": 3}
    results = [rows.Result(key, key, each, each, [each]) for key, each in seconds.items()]
    rows.compare(planned, results)
    assert [(each.against_gloo, each.against_ipc) for each in results[-2:]] == [(50, 10), (None, 20)]


def test_an_adapter_is_set_against_the_file_and_a_merge_against_dense(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    seconds = {"file": 12, "adapter": 1, "dense": 8, "merge": 2}
    results = [
        rows.Result(row.key, row.label, seconds[row.key], 0, [], extra_bytes=50 * seconds[row.key])
        for row in rows.lora_rows()
    ]
    rows.compare(rows.lora_rows(), results)
    assert [each.against_baseline for each in results] == [None, 12, None, 4]
    server_show.print_lora_table(rows.Results("cuda", ["H100"], "2.13", "0.31", [], 1000, 1, results))
    assert "crosscard, adapter 1,000.0 12.0x 5.0%" in " ".join(capsys.readouterr().out.split())


def test_every_row_takes_one_line_at_80_columns(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(rows, "vllm_release", lambda: (0, 31))
    report = Report(1, "delta", 30_000_000_000, 1.0, stages=dict.fromkeys(["encode", "download", "upload"], 1.0))
    served = [rows.Result(row.key, row.label, 12, 12, [], 12, 12, report, 999, 999) for row in rows.rows_for("cuda", 1)]
    moved = [MovedResult(row.key, row.label, 12, [], 999, report, 4.2) for row in transport_rows("cuda", True)]
    server_show.print_table(rows.Results("cuda", ["H100"], "2.13", "0.31", [], 1, 1, served))
    show.print_table(MovedResults("cuda", ["H100"], "2.13", 1, 1, 1, moved))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    for row in *served, *moved:
        assert any(line.startswith(row.label) and "12,000.0" in line for line in lines), row.label


@pytest.mark.parametrize("options", [["--server-flags=--enforce-eager"], ["--vllm", "--receivers=2"], ["--lora"]])
def test_options_that_do_not_go_together_are_named(options):
    done = crosscard("bench", *options)
    assert done.status == 2
    assert options[-1].split("=")[0] in done.err
