"""An RL loop of your own, in which the server never waits for the trainer.

crosscard run --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 512" --server-cards 1 \
              --trainer "python examples/own_loop.py" --trainer-cards 0

Threads keep requests running, and each sync lands in the middle of them. So a sample can span versions. Its stamps say
which, and one that began more than --max-lag versions ago is dropped.
"""

import argparse
import os
import random
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import torch
import urllib3
from transformers import AutoModelForCausalLM, AutoTokenizer

import crosscard

TOPICS = ["the sea", "a city at night", "an old dog", "rain", "a train", "bread", "the moon", "a garden"]
GROUP, GROUPS_A_STEP, GROUPS_AHEAD = 4, 2, 4
LARGEST_RATIO, TIMEOUT = 3.0, 600


def reward(text):
    """Short words."""
    return -len(text) / max(1, len(text.split()))


def generate(sync, prompt):
    """A group of samples for one prompt. A server that lacks the last version answers 409, and no stale sample."""
    body = {"prompt": prompt, "n": GROUP, "max_tokens": 24, "temperature": 1, "top_p": 1, "top_k": -1, "logprobs": 0}
    body |= {"repetition_penalty": 1, "return_token_ids": True, "return_weight_versions": True}
    headers = {"X-Crosscard-Min-Version": str(sync.version.number)}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    url = f"{sync.servers[0].url}/v1/completions"
    reply = urllib3.request("POST", url, json=body, headers=headers, timeout=TIMEOUT)
    if reply.status != 200:
        raise RuntimeError(f"The server answered {reply.status}: {reply.data[:500]!r}")
    return reply.json()["choices"]


def oldest_version(group):
    return min(int(span["version"]) for sample in group for span in sample["weight_versions"])


def learn_from(model, group):
    """Add the group's gradient. Each token is weighted by how much likelier it is now than when it was sampled."""
    rewards = torch.tensor([reward(sample["text"]) for sample in group])
    for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
        made = len(sample["token_ids"])
        tokens = torch.tensor(sample["prompt_token_ids"] + sample["token_ids"], device=model.device)
        logits = model(tokens[None]).logits[0, -made - 1 : -1].float()
        own = logits.log_softmax(-1).gather(1, tokens[-made:, None])[:, 0]
        sampled = own.new_tensor(sample["logprobs"]["token_logprobs"])
        ratio = (own.detach() - sampled).exp().clamp(max=LARGEST_RATIO)
        (-advantage * (ratio * own).mean() / (GROUP * GROUPS_A_STEP)).backward()
    return float(rewards.mean())


def train(model, prompts, steps, max_lag, learning_rate):
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    # With "continue", running requests stand still for the write alone, and go on from the caches that they have.
    with crosscard.VLLMSync(pause="continue") as sync, ThreadPoolExecutor(GROUPS_AHEAD) as pool:
        sync.send(model, version=1)
        ahead = [pool.submit(generate, sync, random.choice(prompts)) for _ in range(GROUPS_AHEAD)]
        for version in range(1, steps + 1):
            rewards, lags, dropped = [], [], 0
            while len(rewards) < GROUPS_A_STEP:
                wait(ahead, TIMEOUT, FIRST_COMPLETED)
                ahead.remove(first := next((each for each in ahead if each.done()), ahead[0]))
                group = first.result(timeout=0)
                ahead.append(pool.submit(generate, sync, random.choice(prompts)))
                if (lag := version - oldest_version(group)) > max_lag:
                    dropped += 1
                else:
                    rewards.append(learn_from(model, group))
                    lags.append(lag)
            optimizer.step()
            optimizer.zero_grad()
            # It returns once the weights may change again. If it fails, the next send raises, or the `with` does.
            sync.send_async(model, version=version + 1)
            print(f"step={version} reward={sum(rewards) / len(rewards):.2f} lag={max(lags)} dropped={dropped}")


def main():
    parser = argparse.ArgumentParser(description="Train a model to use short words.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one the server serves")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-lag", type=int, default=3, help="in versions, from a sample's first token")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--output", default="own-loop-output")
    options = parser.parse_args()
    if options.max_lag < 0:
        parser.error(f"--max-lag is {options.max_lag}, which would drop every sample. Give 0 or more.")

    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    chats = [[{"role": "user", "content": f"Write one sentence about {topic}."}] for topic in TOPICS]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    train(model, prompts, options.steps, options.max_lag, options.learning_rate)
    model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
