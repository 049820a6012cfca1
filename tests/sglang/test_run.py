"""`crosscard run` starts `sglang serve`, and ten deltas bring it to the very checkpoint that it loaded at its start."""

import shlex
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.placement.roles import Run
from tests.ports import free_port
from tests.sglang.serving import FLAGS, KEY, environment
from tests.vllm import models
from tests.waiting import wait_until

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


SYNC_AND_WAIT = """
import sys, time, crosscard, transformers
with crosscard.SGLangSync() as sync:
    print("sent", sync.send(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])).version)
    time.sleep(600)
"""


@pytest.mark.wide
def test_a_server_that_dies_after_a_sync_is_started_again(tmp_path):
    model, sglang = models.save_tiny("moe", tmp_path / "model", words=True), Path(sys.executable).with_name("sglang")
    server = shlex.join([str(sglang), "serve", model, *FLAGS, "--port", str(free_port())])
    roles = "--server", server, "--trainer", shlex.join([sys.executable, "-c", SYNC_AND_WAIT, model])
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        closing(Run(Path(folder), *roles, env=environment(tmp_path))) as run,
    ):
        wait_until(lambda: "[trainer] sent 1" in run.out or run.launcher.poll() is not None, 800)
        assert run.launcher.poll() is None, run.out[-4000:] + run.err
        [supervisor] = psutil.Process(run.launcher.pid).children()
        min(supervisor.children(), key=psutil.Process.create_time).kill()
        wait_until(lambda: "starting it again" in run.err)
        run.launcher.terminate()
        run.finish()
