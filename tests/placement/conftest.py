import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.placement.roles import Run


@pytest.fixture
def start():
    """Starts `crosscard run`, in a folder whose path is short enough to hold its socket."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        yield lambda *options, **rest: stack.enter_context(contextlib.closing(Run(folder, *options, **rest)))
