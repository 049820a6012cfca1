"""Virtual environments outside the checkout, made in moments and filled by the running environment's pip."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, env=os.environ):
    """The output of a command that must succeed."""
    env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(python, *arguments):
    return run(sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments)


def would_install(python, requirement):
    """The packages that pip would add or replace, by name."""
    report = json.loads(pip(python, "install", "--dry-run", "--report", "-", requirement))
    return {canonicalize_name(item["metadata"]["name"]) for item in report["install"]}


class Environment:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        (self.site,) = self.prefix.glob("lib/python*/site-packages")

    def borrow_packages(self):
        """Shows it the running environment's packages but crosscard. They lie outside it, so pip cannot remove them."""
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "crosscard" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")

    def pretend(self, name, version, requires=()):
        """Records a package as installed, which is all that pip's resolver sees of it."""
        record = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        (record / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {need}" for need in requires]) + "\n")

    def install(self, requirement):
        pip(self.python, "install", "--no-compile", requirement)

    def locate(self, module):
        """The file that `import module` would load, or None."""
        script = f"import importlib.util as u; print(getattr(u.find_spec({module!r}), 'origin', ''), end='')"
        found = run(self.python, "-c", script, cwd=self.folder)
        return Path(found) if found else None

    def crosscard(self, *arguments, env=os.environ):
        return run(self.prefix / "bin/crosscard", *arguments, cwd=self.folder, env=env)
