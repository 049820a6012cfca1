"""The model, its task and its learning rule."""

import hashlib
from typing import Any

import torch
import transformers

from crosscard.errors import UsageError

PROMPT = "The answer is"
TASK = "the share of characters that are digits"
GROUP = 16
NEW_TOKENS = 8
LEARNING_RATE = 3e-5
SAMPLER_DTYPE = torch.bfloat16


def load(name: str, dtype: torch.dtype, device_type: str) -> tuple[Any, Any]:
    """The model and its tokenizer. The model is on the CPU where this torch cannot use `device_type`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot load {name!r}. Give --model a causal language model's folder or Hugging Face name.\n{error}"
        ) from error
    usable = torch.get_device_module(device_type).is_available()
    # eval() also for the trainer: with dropout it would score a policy other than the one that sampled.
    return model.to(device_type if usable else "cpu").eval(), tokenizer


def sample(model: Any, prompt: list[int]) -> list[list[int]]:
    """A group of continuations of one length, drawn from the model's own distribution."""
    # Replaced whole, so that the checkpoint's temperature, penalties and stop token cannot apply.
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
    tokens = torch.tensor([prompt] * GROUP, device=model.device)
    return list(model.generate(tokens, attention_mask=torch.ones_like(tokens))[:, len(prompt) :].tolist())


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def learn(
    model: Any, optimizer: torch.optim.Optimizer, prompt: list[int], samples: list[list[int]], rewards: list[float]
) -> None:
    """One policy-gradient step, with each reward measured against the group's, as in GRPO."""
    tokens = torch.tensor([prompt + one for one in samples], device=model.device)
    scores = torch.tensor(rewards, device=model.device)
    advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
    logits = model(tokens[:, :-1], use_cache=False).logits[:, len(prompt) - 1 :]
    log_probabilities = logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None]).squeeze(-1)
    (-advantages * log_probabilities.mean(-1)).mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def fingerprint(model: torch.nn.Module) -> str:
    """SHA-256 of the weights in the sampler's dtype. It shares no code with the sync's own checksum."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(name.encode())
        digest.update(parameter.detach().to(SAMPLER_DTYPE).cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
