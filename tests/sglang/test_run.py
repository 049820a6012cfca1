"""`crosscard run` starts `sglang serve`, and ten deltas bring it to the very checkpoint that it loaded at its start."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ports import free_port
from tests.sglang.serving import FLAGS, KEY, environment
from tests.vllm import models

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]
# The trainer repeats these steps, and so both run on one thread.
TRAIN = """
import sys, transformers
from tests.sglang.trainer import models, ten_steps
model = models.load(sys.argv[1])
list(ten_steps(model))
model.save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def test_ten_deltas_equal_a_fresh_start(tmp_path):
    first, last, env = (
        models.save_tiny("moe", tmp_path / "first", words=True),
        str(tmp_path / "last"),
        environment(tmp_path),
    )
    subprocess.run([sys.executable, "-c", TRAIN, first, last], env=env, check=True, timeout=300)
    sglang = str(Path(sys.executable).with_name("sglang"))
    server = shlex.join([sglang, "serve", last, *FLAGS, "--port", str(free_port()), "--api-key", KEY])
    trainer = shlex.join([sys.executable, "-m", "tests.sglang.trainer", first])
    command = [sys.executable, "-m", "crosscard", "run", "--device", "cpu", "--server", server, "--trainer", trainer]
    run = subprocess.run([*command, "--stop-timeout", "1"], env=env, capture_output=True, text=True, timeout=800)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr
    for line in ("keys *** ***", "equal before: False", "modes:" + 10 * " delta", "equal after: True"):
        assert f"[trainer] {line}\n" in run.stdout
    assert "plugin_weight_update" not in run.stdout
    assert "cannot see which SGLang" not in run.stderr
