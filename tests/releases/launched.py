"""A server that `crosscard run` starts, so that it has the flags which a user of that vLLM would get."""

import shlex
import sys

from tests.vllm.probe import Probe
from tests.vllm.serving import Served


class Launched(Served):
    def __init__(self, model, folder, *flags):
        # The probe rides on the worker's class, which leaves the one extension slot to `run`.
        flags = (*flags, "--worker-cls", f"{__name__}.ProbedWorker")
        variables = {"CROSSCARD_ALLOW_WORKER_RPC": "1"}
        super().__init__(model, folder, *flags, address=folder / "sync", **variables)
        run = [sys.executable, "-m", "crosscard", "run", "--device", "cpu", "--sync"]
        self._command = [*run, "--server", shlex.join(self._command)]


def __getattr__(name):
    if name != "ProbedWorker":
        raise AttributeError(name)
    from vllm.v1.worker.cpu_worker import CPUWorker

    return type(name, (Probe, CPUWorker), {"discard": lambda *_: None})  # which the CPU refuses
