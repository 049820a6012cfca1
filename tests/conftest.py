import os
import signal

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
