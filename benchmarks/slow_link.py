"""Syncs real optimiser steps between two hosts on a slow link, beside dense gloo. Each step goes over the `tls`
transport, and over the `gloo` transport, which does not encrypt. Run as root, from the checkout:

python -m benchmarks.slow_link [--device cuda] [--model NAME_OR_FOLDER] [--lr 3e-6]
"""

import argparse
import hashlib
import itertools
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks.hosts import ADDRESSES, INTERFACE, two_hosts

BASELINE_RUNS = 2
PORTS = {"tls": 29500, "gloo": 29501}


def launch(options):
    env = {**os.environ, "CROSSCARD_TOKEN": secrets.token_hex(), "GLOO_SOCKET_IFNAME": INTERFACE, "HF_HUB_OFFLINE": "1"}
    if not Path(options.model).is_dir():
        from huggingface_hub import snapshot_download

        # The two hosts reach only each other.
        options.model = snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    with two_hosts(options.rate) as hosts, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--model", options.model, "--folder", folder]
        ranks = [subprocess.Popen([*host, *command, "--rank", str(rank)], env=env) for rank, host in enumerate(hosts)]
        try:
            sys.exit(max(abs(rank.wait(1800)) for rank in ranks))
        finally:
            for rank in ranks:
                rank.kill()


def work(options):
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM

    import crosscard

    store = dist.FileStore(f"{options.folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=options.rank, world_size=2, timeout=timedelta(seconds=600))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    # Both methods start from bf16 copies, so neither pays for the cast.
    weights = {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}
    optimiser = torch.optim.AdamW(model.parameters(), lr=options.lr)
    torch.manual_seed(0)

    def train():
        tokens = torch.randint(model.config.vocab_size, (2, 32), device=options.device)
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        for name, tensor in model.named_parameters():
            weights[name].copy_(tensor.detach())

    def timed(move, weights=weights):
        digest, digests = hashlib.sha256(), [None, None]
        torch.get_device_module(options.device).synchronize()
        dist.barrier()
        started = time.perf_counter()
        result = move()
        seconds = time.perf_counter() - started
        dist.barrier()
        for tensor in weights.values():
            digest.update(tensor.view(torch.int16).cpu().numpy())
        dist.all_gather_object(digests, digest.hexdigest())
        if digests[0] != digests[1]:
            sys.exit("The two hosts hold different weights.")
        return seconds, result

    def broadcast():
        for tensor in weights.values():
            dist.broadcast(tensor, 0)
        dist.barrier()

    baseline = min(timed(broadcast)[0] for _ in range(BASELINE_RUNS))
    addresses = {name: f"tcp://{ADDRESSES[0]}:{port}" for name, port in PORTS.items()}
    turns = [list(PORTS)[:: -1 if step % 2 else 1] for step in range(options.steps)]
    if options.rank:
        copies = {name: {key: tensor.clone() for key, tensor in weights.items()} for name in PORTS}
        receivers = {name: crosscard.Receiver(addresses[name], copies[name], timeout=600) for name in PORTS}
        for name in itertools.chain(*turns):
            timed(receivers[name].receive, copies[name])
        return
    print(f"{sum(tensor.nbytes for tensor in weights.values()) / 1e6:.0f} MB at {options.rate}; gloo {baseline:.3f} s")
    senders = {name: crosscard.Sender(addresses[name], transport=name, timeout=600) for name in PORTS}
    ratios = []
    for turn in turns:
        train()
        results = {name: timed(partial(senders[name].send, weights)) for name in turn}
        (seconds, report), (in_clear, other) = results["tls"], results["gloo"]
        line = f"{report.version:3} {report.mode} {seconds * 1e3:8.1f} ms {baseline / seconds:6.1f}x"
        line += f"  ({other.mode} in clear {in_clear * 1e3:8.1f} ms)"
        if report.changed:
            each = report.wire_bytes / (report.changed * report.dense_bytes / 2)
            line += f"  {report.changed:.2%} changed, {each:.2f} bytes each"
        if report.mode == other.mode == "delta":
            ratios.append(seconds / in_clear)
        print(line, flush=True)
    if ratios:
        print(f"A delta over tls takes {statistics.median(ratios):.2f} of its time in clear (median of {len(ratios)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (launch if options.rank is None else work)(options)
