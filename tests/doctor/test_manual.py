"""Runs what docs/doctor.md shows."""

import re
import shlex
from pathlib import Path

from tests.level_zero import hosts
from tests.level_zero.hosts import Gpu, Host, bare_python, crosscard

PAGE = (Path(__file__).parents[2] / "docs/doctor.md").read_text()


def test_the_sample_listing():
    done = crosscard("devices", env=hosts.HEALTHY_PAIR.env(ZE_AFFINITY_MASK="1-3"))
    assert f"```text\n{done.stdout}{done.stderr}```" in PAGE


def test_comparing_two_environments(tmp_path):
    for name in ("old-env", "new-env"):
        (tmp_path / name).symlink_to(Path(bare_python()).parents[1])
    for line in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        command, _, target = line.partition(" > ")
        done = crosscard(*shlex.split(command)[1:], env=Host((Gpu(0x83),)).env(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        if target:
            (tmp_path / target).write_text(done.stdout)
    assert done.stdout == "No differences.\n"
    assert (tmp_path / "report.md").exists()
