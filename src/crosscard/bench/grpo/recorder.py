"""Notes when a TRL trainer generates, syncs and waits, from outside its own calls."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from transformers import TrainerCallback

from crosscard.bench.rows import Span


class Recorder(TrainerCallback):
    """Trains once. Each step is logged, which waits for the card, so the host's clock will do."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._generation, self._outer = trainer, trainer.vllm_generation, ExitStack()
        self._spans: dict[str, list[Span]] = {"generating": [], "syncing": [], "held": []}
        self.ends: list[float] = []
        """Of each step."""

    def train(self) -> None:
        trainer, generation = self._trainer, self._generation
        sampler = (
            (generation.vllm_client.session, "post") if generation.mode == "server" else (generation.llm, "generate")
        )
        trainer.add_callback(self)
        try:
            with self._timed(*sampler, "generating"), self._timed(generation, "sync_weights", "syncing"):
                trainer.train()
        finally:
            trainer.remove_callback(self)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """By now an overlap has wrapped these calls, and so its waits fall within them."""
        for name in "sync_weights", "generate":
            self._outer.enter_context(self._timed(self._generation, name, "held"))

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps:
            self._outer.close()

    def on_log(self, *_: Any, **given: Any) -> None:
        if "loss" in given["logs"]:
            self.ends.append(time.perf_counter())

    def spans(self, start: float, end: float) -> dict[str, list[Span]]:
        """What ran between two moments, in seconds from the first. Training is all that the trainer does unheld."""
        edges = [start, *(edge for span in self._spans["held"] for edge in span), end]
        spans = self._spans | {"training": list(pairwise(edges))[::2]}
        return {
            name: [(max(a, start) - start, min(b, end) - start) for a, b in spans[name] if max(a, start) < min(b, end)]
            for name in ("generating", "training", "syncing")
        }

    def _timed(self, owner: Any, method: str, name: str) -> Any:
        call: Callable[..., Any] = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = call(*args, **kwargs)
            self._spans[name].append((started, time.perf_counter()))
            return result

        return patch.object(owner, method, timed)
