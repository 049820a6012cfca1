import os

import pytest

for name in ("HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"):
    os.environ[name] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def pytest_runtest_setup(item):
    kinds = {"gpu": ("cuda", "xpu"), "intel": ("xpu",)}
    for marker, devices in kinds.items():
        if item.get_closest_marker(marker):
            import torch

            if not any(getattr(torch, device).is_available() for device in devices):
                pytest.skip(f"needs a {' or '.join(devices)} card")
