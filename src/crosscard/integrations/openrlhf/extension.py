"""The worker extension of OpenRLHF's engines."""

from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

from crosscard.integrations.vllm.actors.extension import ActorExtension


class OpenRLHFExtension(WorkerWrap, ActorExtension):  # type: ignore[misc]
    """OpenRLHF's calls, and crosscard's."""
