"""verl's vLLM server actor, under the backend `crosscard`."""

from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from crosscard.errors import UsageError
from crosscard.integrations.vllm.actors.host import EngineHost


class CrosscardServer(vLLMHttpServer, EngineHost):  # type: ignore[misc]
    """verl's server, whose workers are crosscard's receivers."""

    def _get_worker_extension_cls(self) -> str:
        return "crosscard.integrations.verl.extension.VerlExtension"

    def _validate_configs(self) -> None:
        if getattr(self.model_config.hf_config, "quantization_config", None):  # only here is the checkpoint's read
            raise _refused("a quantised checkpoint, whose weights verl's own loader converts", "Choose another backend")
        super()._validate_configs()

    def _crosscard_engine(self) -> Any:
        return self.engine

    async def release_kv_cache(self) -> None:
        """verl makes room for its buckets by a sleep that discards the weights too. A delta needs those."""

    async def resume_kv_cache(self) -> None:
        """Nothing was released."""


def server_class(replica: Any) -> Any:
    """The actor class for `replica`. Refuses a server that would not run the trainer's policy."""
    config, model = replica.config, replica.model_config
    if (model.lora_rank > 0 or model.lora.get("rank", 0) > 0) and not model.lora.get("merge", False):
        raise _refused("LoRA as an adapter, which verl hands to no checkpoint engine", "Set model.lora.merge=True")
    if config.quantization or (config.qat or {}).get("enable"):
        raise _refused("a quantised rollout, whose weights verl's own loader converts", "Choose another backend")
    if config.mtp and config.mtp.enable and config.mtp.enable_rollout:
        raise _refused("an MTP drafter", "Set model.mtp.enable_rollout=False")
    return ray.remote(CrosscardServer)


def _refused(what: str, remedy: str) -> UsageError:
    return UsageError(f"The checkpoint engine crosscard cannot sync {what}. {remedy}.")
