"""What TRL's importance sampling modes leave of a real model's samples, with no lag and with a lag of one step.

    VLLM_TARGET_DEVICE=cpu python benchmarks/masking.py [--samples 32] [--tokens 512]

vLLM samples from the checkpoint, in bf16 on a card and in float32 on a CPU. The trainer scores the samples at the
checkpoint, and again one AdamW step on, with each linear layer's input and output rounded to bf16. That step's moments
come from ten GRPO gradients, as Adam's very first step is far larger than its later ones.
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM

TOPICS = ["the sea", "a city at night", "an old dog", "rain", "a train", "bread", "the moon", "a garden"]
LEARNING_RATES = 1e-6, 1e-5
GRADIENTS, GROUP, GRADIENT_TOKENS = 10, 4, 64
LARGEST_RATIO = 3.0  # TRL's default


def sample(name, samples, tokens):
    """Groups to take gradients from, and samples to score. All run to their full length."""
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM, SamplingParams

    memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.1, "max_model_len": tokens + 128}
    llm = LLM(name, dtype="bfloat16" if torch.accelerator.is_available() else "float32", enforce_eager=True, **memory)

    def groups(count, size, length):
        topics = [TOPICS[number % len(TOPICS)] for number in range(count)]
        chats = [[{"role": "user", "content": f"Write a long story about {topic}."}] for topic in topics]
        replies = llm.chat(chats, SamplingParams(n=size, max_tokens=length, ignore_eos=True, logprobs=0))
        return [[(reply.prompt_token_ids, each) for each in reply.outputs] for reply in replies]

    return groups(GRADIENTS, GROUP, GRADIENT_TOKENS), [only for (only,) in groups(samples, 1, tokens)]


def score(model, prompt, completion):
    made = len(completion.token_ids)
    tokens = torch.tensor([*prompt, *completion.token_ids], device=model.device)
    logits = model(tokens[None], logits_to_keep=made + 1).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[-made:, None])[:, 0]


@torch.no_grad()
def log_ratios(model, samples):
    sampled = [
        [at[token].logprob for at, token in zip(each.logprobs, each.token_ids, strict=True)] for _, each in samples
    ]
    return torch.stack([score(model, *each) for each in samples]).cpu() - torch.tensor(sampled)


def optimizer_about_to_step(model, groups):
    """The reward is that of examples/grpo.py: short words."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, weight_decay=0, fused=True)
    for group in groups:
        optimizer.step()
        optimizer.zero_grad()
        rewards = torch.tensor([-len(each.text) / max(1, len(each.text.split())) for _, each in group])
        for each, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            (-advantage * score(model, *each).mean() / GROUP).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return optimizer


def round_activations(model):
    """As bf16 autocast does, which many CPUs only emulate, and slowly."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
            layer.register_forward_hook(lambda _, __, output: output.bfloat16().float())


def effective_share(weights):
    """Kish's effective sample size, over the count."""
    return float(weights.sum() ** 2 / weights.square().sum().clamp(min=1e-300) / weights.numel())


def report(lag, gaps):
    for length in gaps.shape[1] // 4, gaps.shape[1]:
        tokens, whole = gaps[:, :length].double().exp(), gaps[:, :length].double().sum(1).exp()
        shares = (
            (whole > LARGEST_RATIO).double().mean(),
            (whole < 1 / LARGEST_RATIO).double().mean(),
            effective_share(whole * (whole <= LARGEST_RATIO)),
            (tokens > LARGEST_RATIO).double().mean(),
            effective_share(tokens.clamp(max=LARGEST_RATIO)),
        )
        print(
            f"| {lag} | {length} | {gaps[:, :length].abs().mean():.3f} |", *(f"{x:.1%} |" for x in shares), flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="TRL's default")
    options = parser.parse_args()
    if options.samples < 1 or options.tokens < 4:
        parser.error(f"--samples is {options.samples} and --tokens is {options.tokens}. Give at least 1 and 4.")
    groups, samples = sample(options.model, options.samples, options.tokens)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    start = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = optimizer_about_to_step(model, groups)
    round_activations(model)
    print("| Lag | Tokens | Mean gap | Samples masked | Weighted under 1/3 | Effective | Tokens cut | Effective |")
    print("|---" * 8 + "|")
    report("None", log_ratios(model, samples))
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    step = [parameter.detach() - before for parameter, before in zip(model.parameters(), start, strict=True)]
    for rate in LEARNING_RATES:
        for parameter, before, change in zip(model.parameters(), start, step, strict=True):
            parameter.data = before + rate * change
        report(f"A step at {rate:g}", log_ratios(model, samples))


if __name__ == "__main__":
    main()
