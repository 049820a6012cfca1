"""The worker extension of verl's vLLM servers, under the backend `crosscard`."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from crosscard.integrations.vllm.extension import WorkerExtension


class VerlExtension(vLLMColocateWorkerExtension, WorkerExtension):  # type: ignore[misc]
    """verl's calls, and crosscard's."""
