"""PEFT models with random adapters, and what a server makes of them."""

import torch

from tests.vllm import models

TOKENS = list(range(100, 132))


def adapted(path, seed=0, dtype=torch.float32, **settings):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    return step(peft.get_peft_model(models.load(path, dtype), config).eval())


@torch.no_grad()
def step(model, size=0.02):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn_like(parameter)
    return model


def scores(server, name, tokens=TOKENS):
    body = {"model": name, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    positions = server.post("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
    return torch.tensor([at[str(token)]["logprob"] for at, token in zip(positions, tokens[1:], strict=True)])


def gap(server, name, model):
    return float((scores(server, name) - models.logprobs(model, TOKENS)).abs().mean())


def next_token(server, name, prompt):
    """Unlike `scores`, this reads the prefix cache."""
    body = {"model": name, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][0]
