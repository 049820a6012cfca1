"""For a vLLM that syncs through the worker extension, and takes only one."""

from crosscard.bench.vllm.extension import BenchWorker
from crosscard.integrations.vllm import extension


class WorkerExtension(BenchWorker, extension.WorkerExtension):
    """Both."""
