import json
import subprocess
import sys

import msgspec
import pytest
import torch

from crosscard.bench import show
from crosscard.bench.rows import Results, Task
from crosscard.bench.suites import SUITES
from crosscard.bench.weights import Weights, decoder_shapes
from tests.commands import crosscard


def bench(*arguments):
    command = [sys.executable, "-m", "crosscard", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


@pytest.mark.slow
def test_every_row_runs_and_is_shown(tmp_path, capsys):
    done = bench("--device", "cpu", "--size", 0.004, "--repeats", 1, "--json", "--chart", tmp_path / "chart.png")
    assert done.returncode == 0, done.stderr
    rows = {row["key"]: row for row in json.loads(done.stdout)["rows"]}
    assert list(rows) == [row.key for row in SUITES["transport"].rows(Task("transport", "cpu", 1, 1, 1), False)]
    for row in rows.values():
        assert row["against"] == {"gloo": pytest.approx(rows["gloo"]["seconds"] / row["seconds"])}
    assert rows["delta-3"]["report"]["changed"] == pytest.approx(0.03, rel=0.05)
    assert rows["over-gloo"]["report"]["paths"] == ["gloo (host to host)"]
    assert f"[{len(rows)}/{len(rows)}]" in done.stderr
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    show.print_table(msgspec.json.decode(done.stdout, type=Results))
    assert "338 bf16 tensors" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--only=glue", "--device=tpu", "--chart=chart.txt"])
def test_bad_options_are_named(option):
    done = crosscard("bench", option)
    assert done.status == 2
    assert option.split("=")[1] in done.err


def test_the_default_size_is_a_real_decoder():
    shapes = [shape for group in decoder_shapes(3.09e9) for shape in group.values()]
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (338, 1_543_714_304)


def test_the_check_sees_one_wrong_bit_and_a_sync_that_did_nothing():
    weights = Weights(1e6, torch.device("cpu"), fused=True)
    weights.choose_share(0.01)
    weights.become(1)
    assert weights.equal(1)
    assert not weights.equal(2)
    weights.tensors["norm.weight"].view(torch.int16)[-1] ^= 4
    assert not weights.equal(1)
