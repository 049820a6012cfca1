"""The trainer's half of the check: its log-probabilities for a few fixed tokens, and how far rounding moves them."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.policy.settings import text_config
from crosscard.trainer.names import unwrapped

LENGTH = 64
LEAST_NOISE = torch.finfo(torch.float16).eps / 2
"""Cards multiply float32 with as few bits as float16 has."""


def language_model(model: torch.nn.Module) -> Any:
    """The Hugging Face model in `model`, which may sit under a value head or PEFT, or else `model` itself."""
    return next((each for each in model.modules() if hasattr(type(each), "get_input_embeddings")), unwrapped(model))


def tokens_for(model: torch.nn.Module, seed: int = 0, room: int = LENGTH) -> list[int]:
    """The same tokens for the same model and seed. They keep clear of special ones, which need an image."""
    inner = language_model(model)
    config = getattr(inner, "config", None)
    sizes = (each.num_embeddings for each in inner.modules() if isinstance(each, torch.nn.Embedding))
    if not (vocabulary := getattr(text_config(config), "vocab_size", None) or next(sizes, None)):
        raise UsageError(f"The check needs a language model, and {type(inner).__name__} has no token embedding.")
    special = [value for name, value in getattr(config, "__dict__", {}).items() if "_token_" in name]
    usable = [token for token in range(min(vocabulary // 8, 1000), min(vocabulary, 8000)) if token not in special]
    return random.Random(seed).choices(usable, k=max(2, min(LENGTH, room)))


def score(model: torch.nn.Module, tokens: Sequence[int], noise: float | None = None) -> torch.Tensor:
    """Each token's log-probability after those before it.

    With `noise`, each layer's output gets that relative error, or that of its own dtype if larger.
    """
    model = unwrapped(model)
    inner = language_model(model)
    embedding = inner.get_input_embeddings() if hasattr(inner, "get_input_embeddings") else inner
    ids = torch.tensor([tokens], device=next(embedding.parameters()).device)
    options = {"use_cache": False} if hasattr(inner, "get_input_embeddings") else {}
    with _undisturbed(model), ExitStack() as hooks:
        if noise is not None:
            ends = (embedding, getattr(inner, "get_output_embeddings", lambda: None)())
            blur = _Blur(noise, unquantised=ends)
            for module in model.modules():
                if module._parameters:
                    hooks.enter_context(module.register_forward_hook(blur))
        # PEFT's wrapper and FSDP's root do some of the work. Any other wrapper may want other arguments.
        outer = model if hasattr(model, "peft_config") or hasattr(model, "reshard") else inner
        output = outer(input_ids=ids, **options) if options else outer(ids)
        logits = getattr(output, "logits", output)
        logits = logits["logits"] if isinstance(logits, dict) else logits[0] if isinstance(logits, tuple) else logits
        if not (isinstance(logits, torch.Tensor) and logits.shape[:-1] == ids.shape):
            raise UsageError(f"The check needs logits for each token, and {type(outer).__name__} gives none.")
        scores = logits[0, :-1].float().log_softmax(-1)
        return scores.gather(1, ids[0, 1:, None].to(scores.device))[:, 0].cpu()


class _Blur:
    """A forward hook that adds the error of rounding, or of quantised weights, to a layer's output."""

    def __init__(self, noise: float, unquantised: Sequence[object]) -> None:
        self._noise, self._unquantised = max(noise, LEAST_NOISE), unquantised
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, module: torch.nn.Module, inputs: object, output: object) -> object:
        if type(output) is not torch.Tensor or not output.is_floating_point() or not output.numel():
            return output
        if output.device not in self._generators:
            self._generators[output.device] = torch.Generator(output.device).manual_seed(0)
        draws = torch.randn(output.shape, generator=self._generators[output.device], device=output.device)
        exact = output.float()
        # Rounding errs by a share of each value. A quantised product errs by a share of a typical one.
        dtypes = output.dtype, getattr(module, "compute_dtype", None) or output.dtype  # bitsandbytes casts it back
        own = max(torch.finfo(dtype).eps for dtype in dtypes) / 2
        rounding = max(own, min(self._noise, torch.finfo(torch.bfloat16).eps / 2))
        size = exact.abs() * rounding
        is_product = any(each is not None and each.ndim > 1 for each in module._parameters.values())
        if self._noise > rounding and is_product and module not in self._unquantised:
            size += exact.abs().mean(-1, keepdim=True) * self._noise
        return (exact + size * draws).to(output.dtype)


@contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """Evaluate `model` without gradients or compiling, then put back its modes, its shards and the random state."""
    modes = [(module, module.training) for module in model.modules()]
    cards = {parameter.device for parameter in model.parameters() if not (parameter.is_cpu or parameter.is_meta)}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(cards, device_type=next(iter(cards)).type if cards else "cuda"))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module, _ in modes:
                module.training = False
            yield
        finally:
            for module, training in modes:
                module.training = training
                if hasattr(module, "_get_fsdp_state"):
                    module.reshard()  # type: ignore[operator]
