"""The worker extension of OpenRLHF's engines."""

from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

from crosscard.integrations.vllm.extension import WorkerExtension


class OpenRLHFExtension(WorkerWrap, WorkerExtension):  # type: ignore[misc]
    """OpenRLHF's calls, and crosscard's."""
