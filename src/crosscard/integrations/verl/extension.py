"""The worker extension of verl's vLLM servers, under the backend `crosscard`."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from crosscard.integrations.vllm.actors.extension import ActorExtension


class VerlExtension(vLLMColocateWorkerExtension, ActorExtension):  # type: ignore[misc]
    """verl's calls, and crosscard's."""
