import re
import subprocess
import sys


def test_the_two_programs_in_the_manual_sync(pytestconfig, address):
    trainer, server = re.findall(
        r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/sync.md").read_text(), re.DOTALL
    )
    options = {"cwd": address.rpartition("/")[0], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program], **options) for program in (trainer, server)]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs[0].count("verified='weights'") == 3
    assert outputs[1].split() == ["dense", "delta", "delta"]
