"""Has the server generate a trainer's next batch while it trains on this one.

TRL's own loop is unchanged. Where it would generate batch n, this takes that batch's request, which was made one batch
ago. TRL syncs as ever, between the two, and the request for batch n+1 then goes out. So every collective stays on the
trainer's own thread, and no sample spans two versions.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.integrations.trl import metrics, retries
from crosscard.integrations.trl.connection import connection_of
from crosscard.integrations.trl.lookahead import Lookahead
from crosscard.integrations.trl.prefetch import Prefetch

logger = logging.getLogger("crosscard")

_SERIAL = ("tools", "environment_factories", "environment_factory", "rollout_func")
_SEAMS = ("_generate_and_score_completions", "vllm_generation", "_last_loaded_step", "_step", "num_iterations")
_LARGEST_RATIO = 3.0
"""For RLOO. It is GRPO's default."""


class _Asked(Exception):
    """Ends a rehearsal where TRL would generate, with that call's arguments."""


def obstacle(trainer: Any) -> str | None:
    """Why this trainer cannot overlap."""
    name = type(trainer).__name__
    if not all(hasattr(trainer, seam) for seam in _SEAMS):
        return f"overlap=True is for GRPOTrainer and RLOOTrainer, and this is {name}. Leave it out."
    if serial := next((each for each in _SERIAL if getattr(trainer, each, None)), None):
        return (
            f"overlap=True cannot run with {serial.replace('factories', 'factory')}, as each turn waits for the "
            "trainer's own code. Leave one of them out, or use TRL's AsyncGRPOTrainer."
        )
    return None


def correct_for_the_lag(trainer: Any) -> None:
    """While GRPO is being made, and before it has asked the server for what the correction needs."""
    if getattr(trainer, "vllm_importance_sampling_correction", True) is False:
        logger.warning("overlap=True turns vllm_importance_sampling_correction on, as its samples lag by a batch.")
        trainer.vllm_importance_sampling_correction = True
    if getattr(trainer, "vllm_importance_sampling_mode", None) == "sequence_mask":
        logger.warning(
            "overlap=True takes vllm_importance_sampling_mode='token_truncate' in place of 'sequence_mask', which "
            "weights long samples very unevenly, and drops those that the last step made much likelier."
        )
        trainer.vllm_importance_sampling_mode = "token_truncate"


class Overlap:
    """It lasts for one `train()`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._generation, self._lookahead = trainer, trainer.vllm_generation, Lookahead(trainer)
        self._client: Any = self._generation.vllm_client if trainer.accelerator.is_main_process else None
        self._prefetch: Prefetch | None = None
        self._prefetched_from: int | None = None
        """The version that its stamps are held to."""
        self._upcoming: tuple[Any, Any] | None = None
        """The arguments of the next batch's call."""
        self._phase = "other"
        self._versions: list[int | None] = []
        """What the server held as this batch began, and the one before."""
        self._sampled: Any = None
        """This rank's log-probabilities from the sampler."""

    @contextmanager
    def running(self) -> Iterator[None]:
        trainer, generation = self._trainer, self._generation
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "_generate_and_score_completions", self._generate_and_score),
            (generation, "sync_weights", self._sync_weights),
            (generation, "generate", self._generate),
        ]
        if self._client is not None:
            hooks.append((self._client, "generate", self._ask_server))
        self._ask_for_scores()
        kept = [vars(owner).get(name) for owner, name, _ in hooks]
        for owner, name, hook in hooks:
            setattr(owner, name, partial(hook, getattr(owner, name)))
        try:
            yield
        finally:
            for (owner, name, _), before in zip(hooks, kept, strict=True):
                delattr(owner, name) if before is None else setattr(owner, name, before)
            self.cancel()

    def cancel(self) -> None:
        prefetch, self._prefetch = self._prefetch, None
        if prefetch is not None:
            prefetch.cancel()

    def _ask_for_scores(self) -> None:
        trainer = self._trainer
        if self._generation.logprobs is None:
            self._generation.logprobs = 0
        if self._client is not None and (temperature := trainer.args.temperature) != 1:
            api = connection_of(self._client).sync.servers[0].api
            mode = api.request("GET", "/server_info?config_format=json")["vllm_config"]["model_config"]["logprobs_mode"]
            if mode != "processed_logprobs":
                raise UsageError(
                    f"overlap=True needs the log-probabilities that were sampled from, at temperature {temperature}, "
                    f"and the server gives {mode!r:.40}. Start it with --logprobs-mode processed_logprobs."
                )

    def _get_batch_samples(self, get: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return get(self._lookahead.batches(batches), *args, **kwargs)

    def _generate_and_score(self, generate_and_score: Callable[[Any], Any], inputs: Any) -> Any:
        trainer = self._trainer
        if not trainer.model.training:
            return generate_and_score(inputs)
        every = trainer.args.steps_per_generation * trainer.num_iterations
        following = self._lookahead.after(inputs, every - trainer._step % every)
        self._upcoming = None if following is None else self._rehearse(generate_and_score, following)
        with self._in_phase("taking"):
            batch = generate_and_score(inputs)
        return batch if hasattr(trainer, "vllm_importance_sampling_mode") else self._weighted(batch)

    def _rehearse(self, generate_and_score: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any] | None:
        """Run TRL's own preparation of these prompts, up to its call for samples."""
        trainer, loaded = self._trainer, self._trainer._last_loaded_step
        trainer._last_loaded_step = trainer.state.global_step
        try:
            with self._in_phase("rehearsing"):
                generate_and_score(copy.deepcopy(inputs))
        except _Asked as asked:
            return asked.args[0], asked.args[1]
        finally:
            trainer._last_loaded_step = loaded
        raise UsageError(f"overlap=True cannot run with {type(trainer).__name__}, which does not generate from vLLM.")

    def _sync_weights(self, sync_weights: Callable[[], None]) -> None:
        if self._prefetch is not None:
            self._prefetch.join()  # or its last samples would come from the next version
        sync_weights()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._phase == "rehearsing":
            raise _Asked(args, kwargs | {"profiler": None})
        result = generate(*args, **kwargs)
        if self._phase == "taking":
            self._sampled, upcoming, self._upcoming = result[2], self._upcoming, None
            self._note_lag()
            if upcoming is not None:
                with self._in_phase("asking"):
                    generate(*upcoming[0], **upcoming[1])
        return result

    def _ask_server(self, generate: Callable[..., Any], prompts: Any, **options: Any) -> Any:
        """The client's `generate`, in the main process."""
        connection = connection_of(self._client)
        if self._phase == "asking":
            request = partial(type(self._client).generate.__wrapped__, self._client, prompts, **options)
            self._prefetch = Prefetch(request, (prompts, options), self._client._crosscard_sockets)
            self._prefetched_from = connection.expected
            return retries.no_samples(prompts, options.get("n", 1))
        if self._phase == "taking" and (prefetch := self._prefetch) is not None:
            if prefetch.arguments == (prompts, options):
                with retries.deferring(self._client):
                    prefetch.join()
                    self._prefetch = None
                    connection.sampled = self._prefetched_from
                    return prefetch.result()
                return retries.no_samples(prompts, options.get("n", 1))
            logger.warning("The batch that was generated ahead is not the one that TRL asks for, and is dropped.")
            self.cancel()
        return generate(prompts, **options)

    def _note_lag(self) -> None:
        if self._client is not None:
            connection = connection_of(self._client)
            self._versions = [connection.expected, *self._versions[:1]]
            metrics.record_lag(self._versions.index(connection.sampled))

    def _weighted(self, batch: dict[str, Any]) -> dict[str, Any]:
        """RLOO has no correction of its own, and a ratio for each whole sample."""
        own, mask = batch["old_logps"], batch["completion_mask"]
        sampled = torch.tensor([sum(token[0] or 0.0 for token in sample) for sample in self._sampled]).to(own)
        ratio = (own - sampled * mask.any(1)).exp().clamp(max=_LARGEST_RATIO)
        return batch | {"advantages": batch["advantages"] * ratio}

    @contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        before, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = before
