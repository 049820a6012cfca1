"""The Dockerfile's steps, run outside Docker on a stand-in for what Intel's images hold."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "examples" / "docker"


@pytest.mark.parametrize("own_oneccl", [True, False])
def test_the_entry_point_keeps_the_base_images_oneapi(tmp_path, own_oneccl):
    shutil.copy(DOCKER / "entrypoint.sh", tmp_path)
    (tmp_path / "setvars.sh").write_text("echo banner; export CCL_ROOT=default; set -- changed")
    (tmp_path / "oneapi.sh").write_text("export CCL_ROOT=$CCL_ROOT,own" if own_oneccl else "")
    command = ["bash", tmp_path / "entrypoint.sh", "sh", "-c", 'echo "$0:$CCL_ROOT"', "two words"]
    output = subprocess.check_output(command, env={"PATH": os.defpath, "ONEAPI_ROOT": str(tmp_path)}, text=True)
    assert output == ("two words:default,own\n" if own_oneccl else "two words:\n")


@pytest.mark.slow
def test_pip_does_not_bring_back_the_oneccl_wheel(tmp_path):
    (tmp_path / "torch-2.11.0+xpu.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: torch\nVersion: 2.11.0+xpu\nRequires-Dist: oneccl\n"
    (tmp_path / "torch-2.11.0+xpu.dist-info/METADATA").write_text(metadata)
    text = (DOCKER / "Dockerfile").read_text().replace("${TRL}", "trl").replace("/opt/crosscard ", f"{ROOT} ")
    added = set()
    for arguments in re.findall(r"pip install --no-cache-dir ([^\\\n]*)", text):
        command = [sys.executable, "-m", "pip", "install", "-q", "--dry-run", "--report", "-", *shlex.split(arguments)]
        report = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, timeout=240)
        added |= {each["metadata"]["name"] for each in json.loads(report)["install"]}
    assert "crosscard" in added
    assert not added & {"oneccl", "torch"}
