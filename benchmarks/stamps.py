"""Whether a real vLLM's stamps are true, and what they and the gate cost.

    python -m benchmarks.stamps [--card] [--syncs 200] [--shift 1]
    python -m benchmarks.stamps --cost

Versions differ only in the output layer, so no KV cache can blur which of them made a token. `--shift` is the control:
it moves each boundary between two spans by so many tokens. `--cost` needs a card.
"""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.client import HTTPConnection
from itertools import count, pairwise
from pathlib import Path

import torch

import crosscard
from benchmarks import first_sync
from crosscard.protocol import MIN_VERSION
from crosscard.server.gate import Gate
from tests.vllm import models, serving

CLIENTS, EQUAL = 4, 5e-3
REQUESTS = 64
ROUNDS = {512: 14, 8: 150}
"""By the length of a sample. Short ones show what each request costs, with far less noise."""
COST_FLAGS = ["--middleware", "benchmarks.stamps.Bypass", "--max-num-seqs", str(REQUESTS)]
COST_FLAGS += ["--kv-cache-memory-bytes", "1G", "--max-model-len", "1024"]


class Bypass:
    """A middleware for `--cost`. A request that names no version passes as it would without crosscard."""

    def __init__(self, app):
        self._app, serve = app, Gate.serve
        Gate.serve = lambda gate, each, app: serve(gate, each, app) if each.header(MIN_VERSION) else each.pass_to(app)

    async def __call__(self, *event):
        await self._app(*event)


def keep_asking(server, seed, done):
    """Each choice that was made: its prompt, its tokens, their likeliest alternatives and its spans."""
    draw, made = random.Random(seed), []
    while not done.is_set():
        prompt = draw.choices(range(3, 400), k=8)
        body = {"prompt": prompt, "max_tokens": draw.randint(4, 24), "n": 2, "stream": bool(seed % 2), "logprobs": 3}
        body |= dict.fromkeys(["ignore_eos", "return_tokens_as_token_ids", "return_weight_versions"], True)
        parts = [choice for event in server.complete(body) for choice in event["choices"]]
        for index in range(2):
            own = [part for part in parts if part["index"] == index]
            scores = [part["logprobs"] for part in own if part["logprobs"]]
            tokens = [number(token) for part in scores for token in part["tokens"]]
            top = [{number(token): at[token] for token in at} for part in scores for at in part["top_logprobs"]]
            made.append((prompt, tokens, top, [span for part in own for span in part.get("weight_versions") or ()]))
    return made


def number(token):
    return int(token.removeprefix("token_id:"))


@torch.no_grad()
def judge(model, head, choices, shift):
    found = Counter(dict.fromkeys(["choices", "mixed", "tokens", "unstamped", "false", "as a neighbour's"], 0))
    widest, nearest = 0.0, math.inf
    for prompt, tokens, top, spans in choices:
        for before, after in pairwise(spans):
            before["end"] = after["start"] = min(before["end"] + shift, after["end"])
        versions = [int(span["version"]) for span in spans for _ in range(span["start"], span["end"])]
        found.update(
            choices=1, mixed=len(set(versions)) > 1, tokens=len(tokens), unstamped=len(versions) != len(tokens)
        )
        states = model.model(torch.tensor([prompt + tokens])).last_hidden_state[0, len(prompt) - 1 :]
        for state, given, version in zip(states, top, versions, strict=False):
            scores = (torch.stack([head(version + step) for step in (0, -1, 1)]) @ state).log_softmax(-1)
            own, *others = (scores[:, list(given)] - torch.tensor(list(given.values()))).abs().amax(1).tolist()
            found.update({"false": not own < EQUAL, "as a neighbour's": min(others) < EQUAL})
            widest, nearest = max(widest, own), min(nearest, *others)
    print(f"within {widest:.2g} of their own version, and no nearer than {nearest:.2g} to a neighbour: ", end="")
    return found


def truth(folder, options):
    path = models.save_tiny("tied", folder / "model", words=True, tie_word_embeddings=False)
    model, versions, wrong = models.load(path), count(1), 0
    weights = model.state_dict()

    @cache
    def head(version):
        return 0.2 * torch.randn(weights["lm_head.weight"].shape, generator=torch.Generator().manual_seed(version))

    def send(sync):
        version = next(versions)
        sync.send(weights | {"lm_head.weight": head(version)}, version=version)

    torch.set_num_threads(1)  # the judge's operations are tiny
    flags = [*serving.BACKEND, "--dtype", "float32", *["--enforce-eager"] * options.card]
    # On a card, attention in float32 would otherwise multiply with 10 bits of mantissa.
    served = serving.Served(
        path,
        folder,
        *flags,
        address=folder / "sync",
        on_card=options.card,
        **({"TRITON_F32_DEFAULT": "ieee"} if options.card else serving.ONE_PROCESS),
    )
    with served as server:
        for pause in "wait", "keep", "continue", "abort":
            done = threading.Event()
            with (
                crosscard.VLLMSync(server.url, address=server.address, pause=pause) as sync,
                ThreadPoolExecutor(CLIENTS) as pool,
            ):
                send(sync)
                asking = [pool.submit(keep_asking, server, seed, done) for seed in range(CLIENTS)]
                try:
                    for _ in range(options.syncs):
                        time.sleep(random.uniform(0, 0.12))
                        send(sync)
                finally:
                    done.set()
            print(f"{pause}: ", end="", flush=True)
            found = judge(model, head, [choice for each in asking for choice in each.result()], options.shift)
            print(", ".join(f"{value:,} {name}" for name, value in found.items()), flush=True)
            wrong += found["unstamped"] + found["false"] + found["as a neighbour's"]
            wrong += found["mixed"] if pause in ("wait", "abort") else not found["mixed"]
    return wrong


def cost(server, version):
    """Each sample is a request of its own, which is the most work for the gate."""

    def seconds(stamped, tokens):
        body = {"max_tokens": tokens, "ignore_eos": True, "return_token_ids": True, "return_weight_versions": stamped}
        headers = {"Content-Type": "application/json"} | ({MIN_VERSION: str(version)} if stamped else {})
        bodies = [json.dumps(body | {"prompt": random.choices(range(3, 400), k=32)}) for _ in connections]
        started = time.perf_counter()
        for connection, each in zip(connections, bodies, strict=True):
            connection.request("POST", "/v1/completions", each, headers)
        replies = [connection.getresponse().read() for connection in connections]
        taken = time.perf_counter() - started
        assert all(bool(json.loads(each)["choices"][0].get("weight_versions")) == stamped for each in replies)
        return taken

    connections = [HTTPConnection(server.url.removeprefix("http://"), timeout=300) for _ in range(REQUESTS)]
    for tokens, pairs in ROUNDS.items():
        turns = ({way: seconds(way, tokens) for way in (turn % 2 == 0, turn % 2 == 1)} for turn in range(2 + pairs))
        rounds = list(turns)[2:]
        plain = statistics.median(each[False] for each in rounds)
        added = [each[True] - each[False] for each in rounds]
        middle, (low, high) = statistics.median(added), interval(added)
        print(
            f"{tokens} tokens: a batch takes {plain * 1e3:,.1f} ms, at {REQUESTS * tokens / plain:,.0f} tokens/s."
            f" Stamps and the gate add {middle * 1e3:.1f} ms, or {middle / plain:.2%}"
            f" (95%: {low * 1e3:.1f} to {high * 1e3:.1f} ms).",
            flush=True,
        )


def interval(samples):
    """The median's, by the bootstrap."""
    draw = random.Random(0)
    medians = [statistics.median(draw.choices(samples, k=len(samples))) for _ in range(2000)]
    return statistics.quantiles(medians, n=40)[::38]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", action="store_true")
    parser.add_argument("--syncs", type=int, default=200, help="in each pause mode")
    parser.add_argument("--shift", type=int, default=0)
    parser.add_argument("--cost", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if not options.cost:
            sys.exit(bool(truth(Path(name), options)))
        with (
            first_sync.start(Path(name), *COST_FLAGS) as server,
            crosscard.VLLMSync(server.url, address=server.address) as sync,
        ):
            cost(server, sync.send(models.load(server.model, torch.bfloat16)).version)
