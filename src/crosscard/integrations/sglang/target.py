"""An SGLang rank's model, as something that a receiver writes into."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel

from crosscard.errors import MismatchError, UsageError
from crosscard.model.fit import Parts
from crosscard.model.naming import Conversions
from crosscard.model.target import ModelTarget

logger = logging.getLogger("sglang.crosscard")


class SGLangTarget(ModelTarget):
    """The model of SGLang's `ModelRunner`. A model that SGLang cannot reload is refused."""

    server = "SGLang"
    wake_advice = "POST /resume_memory_occupation"
    eager_advice = "Start it with --disable-decode-cuda-graph --disable-prefill-cuda-graph"
    logger = logger

    def __init__(self, runner: Any) -> None:
        if rejection := runner.weight_updater.load_rejection("crosscard's sync"):
            raise UsageError(rejection)
        if method := runner.model_config.quantization:
            raise UsageError(
                f"crosscard cannot sync a model that SGLang quantised with {method}. Serve it unquantised."
            )
        device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        super().__init__(runner.model, device, SessionLoader(runner))
        self.parts = Parts(conversions=Conversions(runner.model_config.hf_config))
        graphs = (getattr(runner, f"{phase}_cuda_graph_runner", None) for phase in ("prefill", "decode"))
        self.has_graphs = any(each not in (None, runner.eager_runner) for each in graphs)


class SessionLoader:
    """Loads as between SGLang's `/begin_weight_update` and `/end_weight_update`."""

    def __init__(self, runner: Any) -> None:
        self._model, self._updater = runner.model, runner.weight_updater
        marks = (getattr(module, "_direct_weight_update_error", None) for module in self._model.modules())
        self.obstacle: str | None = next(filter(None, marks), None)
        if get_exec().moe.enable_eplb:
            self.obstacle = "expert load balancing moves the experts"
        parallel = get_parallel()
        whole_group = parallel.ep_size == parallel.attn_cp_size == parallel.moe_dp_size == 1
        self.holds_last_shard: bool = whole_group and parallel.tp_rank == parallel.tp_size - 1

    @contextmanager
    def as_created(self) -> Iterator[None]:
        with self._updater.weight_scope():
            yield

    def reload(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._updater.begin_weight_update()
        try:
            with self._updater.weight_scope():
                self._model.load_weights(tensors)
        finally:
            incomplete = self._updater.end_weight_update(run_post_load=False)
        if incomplete:
            raise MismatchError(incomplete)
