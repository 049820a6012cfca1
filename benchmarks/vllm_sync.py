"""Times the whole sync to a real vLLM server, and the part of it that goes to HTTP and to pausing.

VLLM_CPU_KVCACHE_SPACE=1 crosscard run --device cpu --trainer "python benchmarks/vllm_sync.py" \
    --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --max-model-len 256 --enforce-eager"

HTTP is the time outside the transport's own `send`, which begins while the update's request is on its way.
The last row is the control traffic of a sync through vLLM's usual routes, with no weights moved, for comparison.
"""

import argparse
import http.client
import json
import statistics
import time
from urllib.parse import urlsplit

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

import crosscard
from crosscard.serving.addresses import server_urls

SYNCS = {"dense": (False, 0.01), "delta, 0.1%": (True, 0.001), "delta, 1%": (True, 0.01), "delta, 3%": (True, 0.03)}
USUAL_ROUTES = ("/pause?mode=wait", "/start_weight_update", "/finish_weight_update", "/reset_prefix_cache", "/resume")


def change(model, share):
    """Move about `share` of the values by one unit in the last place."""
    for parameter in model.parameters():
        bits = parameter.data.view(-1).view(torch.int16)
        bits[torch.randint(len(bits), (round(share * len(bits)),), device=bits.device)] ^= 1


def measure(model, delta, share, repeats):
    reports = []
    with crosscard.VLLMSync(delta=delta) as sync:
        for _ in range(2 + repeats):  # the first two connect, prove the routes and fill the snapshot
            change(model, share)
            reports.append(sync.send(model))
    reports = reports[2:]
    if any(report.verified != "weights" or report.repaired or (report.mode == "delta") != delta for report in reports):
        raise SystemExit(f"Not the sync that was meant to be timed: {reports[-1]}")
    return {
        "seconds": statistics.median(report.seconds for report in reports),
        "paused": statistics.median(report.pause_seconds for report in reports),
        "http": statistics.median(report.stages["http"] for report in reports),
        "pausing": statistics.median(report.stages["pause"] for report in reports),
    }


def usual_control_seconds():
    started = time.perf_counter()
    for route in USUAL_ROUTES:
        connection = http.client.HTTPConnection(urlsplit(server_urls()[0]).netloc, timeout=60)
        connection.request("POST", route, "{}", {"Content-Type": "application/json"})
        if (status := connection.getresponse().status) != 200:
            raise SystemExit(f"{route} answered {status}.")
        connection.close()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="served in bfloat16")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    rows = {name: measure(model, delta, share, options.repeats) for name, (delta, share) in SYNCS.items()}
    usual = statistics.median(usual_control_seconds() for _ in range(options.repeats))
    if options.json:
        print(json.dumps({"model": options.model, "syncs": rows, "usual_control_seconds": usual}))
        return
    table = Table("Sync (median ms)", "Whole", "Paused", "HTTP", "Pausing", "Their share")
    for name, row in rows.items():
        share = (row["http"] + row["pausing"]) / row["seconds"]
        table.add_row(name, *(f"{1e3 * seconds:.1f}" for seconds in row.values()), f"{share:.1%}")
    table.add_row("vLLM's usual routes alone", f"{1e3 * usual:.1f}")
    Console().print(table)


if __name__ == "__main__":
    main()
