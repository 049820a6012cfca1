import os
import signal
from unittest import mock

import pytest

for name in ("HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"):
    os.environ[name] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

# Under `nohup` or `&` these are ignored, and the processes that tests signal would inherit that. A handler is not.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("intel"):
        import torch

        devices = ["cuda", "xpu"] if item.get_closest_marker("gpu") else ["xpu"]
        if not any(getattr(torch, device).is_available() for device in devices):
            pytest.skip(f"needs a card: {' or '.join(devices)}")
    elif item.get_closest_marker("vllm"):
        # vLLM settles on a platform once in a process, so that must not depend on which test imports it first.
        with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
            from vllm.platforms import current_platform  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`pytest -m intel` runs everything that an Intel card can show, which includes the tests for any card."""
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.intel)


@pytest.fixture
def unstaged(monkeypatch):
    """A version is written as it travels, as one that is too large to stage."""
    monkeypatch.setenv("CROSSCARD_STAGE_MB", "0")
