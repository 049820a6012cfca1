"""Times deltas into two vLLM servers in turn: a plain one, and one that transforms one tensor. From the checkout:

python -m benchmarks.fallback [--card] [--gb 3.1] [--share 0.01] [--layer layers.0.mlp.down_proj]
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import crosscard
from benchmarks.fallback.rounding import VARIABLE, digest, rounded
from crosscard.bench.rig import synchronize
from crosscard.bench.vllm.model import config_for, groups_for
from crosscard.bench.weights import Weights
from tests.vllm import serving

FLAGS = (*serving.BACKEND, "--load-format", "dummy", "--dtype", "bfloat16", "--skip-tokenizer-init")
FLAGS += ("--worker-extension-cls", "benchmarks.fallback.extension.Extension")
WARM_UPS = 3
TARGET = 2


def measure(options, folder, stack):
    """Each server's reports. Both get every version, and take turns at going first."""
    device = torch.device(f"{torch.accelerator.current_accelerator().type}:0" if options.card else "cpu")
    nbytes, name = options.gb * 1e9, f"model.{options.layer}.weight"
    (folder / "config.json").write_text(json.dumps(config_for(nbytes)))
    weights = Weights(nbytes, device, fused=False, groups=groups_for(nbytes))
    if name not in weights.tensors or not name.endswith(("down_proj.weight", "o_proj.weight")):
        sys.exit(f"--layer is {options.layer!r}. Name an o_proj or a down_proj, such as layers.0.mlp.down_proj.")
    weights.choose_share(options.share)
    servers, syncs = {}, {}
    for kind, layer in {"plain": None, "transformed": f"model.{options.layer}"}.items():
        flags = (*FLAGS, *(["--enforce-eager"] if options.eager else []))
        server = serving.Served(
            str(folder), folder, *flags, address=folder / kind, on_card=options.card, **{VARIABLE: layer}
        )
        servers[kind] = stack.enter_context(server)
        syncs[kind] = stack.enter_context(
            crosscard.VLLMSync(server.url, address=server.address, delta=True, timeout=300)
        )
    reports = {kind: [] for kind in servers}
    for version in range(WARM_UPS + options.repeats):
        weights.become(version)
        for kind in sorted(servers, reverse=version % 2 == 1):
            synchronize(device)
            reports[kind].append(syncs[kind].send(weights.tensors))
        for kind, expected in {"plain": weights.tensors[name], "transformed": rounded(weights.tensors[name])}.items():
            if servers[kind].rpc("digest", name) != [{"digest": digest(expected)}]:
                sys.exit(f"The {kind} server holds the wrong {name!r} at version {version}.")
    print(f"{weights.nbytes / 1e9:.2f} GB on {device.type}; {name} is {weights.tensors[name].nbytes / 1e6:.1f} MB")
    return {kind: own[WARM_UPS:] for kind, own in reports.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--card", action="store_true", help="put the trainer and both servers on the first card")
    parser.add_argument("--eager", action="store_true", help="on a card, skip compiling and graphs")
    parser.add_argument("--gb", type=float, default=3.1, help="the model's size")
    parser.add_argument("--share", type=float, default=0.01, help="of the values that each version changes")
    parser.add_argument("--layer", default="layers.0.mlp.down_proj", help="the one that is transformed")
    parser.add_argument("--repeats", type=int, default=21)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        reports = measure(options, Path(folder), stack)
    print("| Server | Sync, ms | Paused, ms | Bytes sent | Tensors reloaded |\n|---|---|---|---|---|")
    costs = {}
    for kind, own in reports.items():
        seconds, paused, sent = (
            statistics.median(getattr(report, field) for report in own)
            for field in ("seconds", "pause_seconds", "wire_bytes")
        )
        costs[kind] = seconds, sent
        print(f"| {kind} | {seconds * 1e3:.1f} | {paused * 1e3:.1f} | {sent:,.0f} | {len(own[-1].reloaded)} |")
    ratios = [one / other for one, other in zip(costs["transformed"], costs["plain"], strict=True)]
    print(f"{ratios[0]:.2f} times the time and {ratios[1]:.2f} times the bytes; the target is at most {TARGET}.")
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
