"""OpenRLHF's engine actor, with workers that are crosscard's receivers."""

from typing import Any

from openrlhf.trainer.ray.vllm_engine import RolloutRayActor

from crosscard.integrations.vllm.actors.host import EngineHost

_EXTENSION = "crosscard.integrations.openrlhf.extension.OpenRLHFExtension"


class CrosscardRolloutActor(RolloutRayActor.__ray_actor_class__, EngineHost):  # type: ignore[misc]
    """Takes the place of `RolloutRayActor`."""

    async def __init__(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        await super().__init__(*args, **kwargs | {"worker_extension_cls": _EXTENSION})

    def _crosscard_engine(self) -> Any:
        return self.llm
