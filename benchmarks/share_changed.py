"""The share of a server's values that one optimiser step changes. Needs the `demo` extra and peft.

    python benchmarks/share_changed.py

Each row trains fp32 weights with AdamW on the demo's task, with real samples and policy gradients, and compares the
bits of consecutive versions in the server's dtype.

A checkpoint saved in bf16 starts with every value at the centre of its rounding interval, so the first steps change
fewer values than later ones will. The "spread" columns remove that head start: they apply the same updates to values
placed at random within those intervals.
"""

import argparse
import statistics

import peft
import torch

from crosscard.demo import policy

RUNS = [("full", 1e-6), ("full", 3e-6), ("full", 1e-5), ("LoRA", 1e-5), ("LoRA", 1e-4)]
COLUMNS = [(dtype, spread) for dtype in (torch.bfloat16, torch.float16) for spread in (False, True)]
WARM_UP = 2  # Adam's first steps move every value by the whole learning rate.


def offset_within_rounding(weight):
    """A random offset of under half a bf16 step for each value."""
    _, exponent = torch.frexp(weight)
    return torch.ldexp(torch.rand_like(weight) - 0.5, exponent - 8) * (weight != 0)


@torch.no_grad()
def server_versions(model, weights, offsets):
    """For each column, the bits that a server would hold now."""
    lora = isinstance(model, peft.PeftModel)
    if lora:
        model.merge_adapter()
    versions = [
        [(w + offset if spread else w).to(dtype).view(torch.int16) for w, offset in zip(weights, offsets, strict=True)]
        for dtype, spread in COLUMNS
    ]
    if lora:
        model.unmerge_adapter()
    return versions


def share_changed(old, new):
    return sum(int(torch.count_nonzero(a != b)) for a, b in zip(old, new, strict=True)) / sum(map(torch.numel, new))


def measure(name, device, method, learning_rate, steps):
    torch.manual_seed(0)
    model, tokenizer = policy.load(name, torch.float32, device)
    sampler = model  # peft changes this module in place, so it samples with the adapters too.
    weights = list(model.parameters())
    offsets = [offset_within_rounding(weight.detach()) for weight in weights]
    if method == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, weight_decay=0, fused=True)
    prompt = tokenizer.encode(policy.PROMPT)

    def step():
        samples = policy.sample(sampler, prompt)
        rewards = [policy.reward(text) for text in tokenizer.batch_decode(samples, skip_special_tokens=True)]
        policy.learn(model, optimizer, prompt, samples, rewards)

    for _ in range(WARM_UP):
        step()
    shares = []
    old = server_versions(model, weights, offsets)
    for _ in range(steps):
        step()
        new = server_versions(model, weights, offsets)
        shares.append(list(map(share_changed, old, new)))
        old = new
    return [statistics.mean(column) for column in zip(*shares, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "xpu"])
    parser.add_argument("--steps", type=int, default=6, help=f"steps averaged, after {WARM_UP} that are not")
    arguments = parser.parse_args()
    print("| Training | Learning rate | bf16 | bf16, spread | fp16 | fp16, spread |\n|---|---|---|---|---|---|")
    for method, learning_rate in RUNS:
        shares = measure(arguments.model, arguments.device, method, learning_rate, arguments.steps)
        print(f"| {method} | {learning_rate:g} | {' | '.join(f'{share:.2%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
