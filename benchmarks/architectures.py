"""Syncs small random models of popular architectures to real vLLM servers, and checks each one's behaviour.

    python benchmarks/architectures.py --card --jobs 16 [CASE ...]

A case is ARCHITECTURE, trained in float32 and served in bf16, or ARCHITECTURE:PRECISION, trained in bf16. Each starts
a server, syncs a model that has taken a large step, then syncs a small one. `wrong` is the gap before the first sync,
which the check must object to. A vision-language case needs torchvision, and then syncs a text-only trainer too.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import crosscard
from crosscard.serving.policy import check

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' models and servers

from tests.vllm import architectures, models, serving

PRECISIONS = {
    "bf16": ("--dtype", "bfloat16"),
    "fp16": ("--dtype", "float16"),
    "fp8": ("--dtype", "bfloat16", "--quantization", "fp8"),
}
VARIED = ("qwen3", "qwen3_moe", "lfm2", "qwen2_5_vl")
CASES = [*architectures.ARCHITECTURES, *(f"{name}:{precision}" for name in VARIED for precision in ("fp16", "fp8"))]
TEXT_ONLY = ("gemma3", "qwen3_5")
CARD_FLAGS = ("--enforce-eager", "--gpu-memory-utilization", "0.02")
VISION_FLAGS = ("--skip-mm-profiling", "--limit-mm-per-prompt", '{"image": 1, "video": 0}')
COLUMNS = ("case", "kind", "sync", "gap", "typical", "allowed", "wrong", "check ms", "note")


def flags_for(name, precision, on_card):
    architecture = architectures.ARCHITECTURES[name]
    flags = [*serving.BACKEND, *PRECISIONS[precision], *(CARD_FLAGS if on_card else ())]
    flags += VISION_FLAGS if architecture.vision else ["--skip-tokenizer-init"]
    if on_card and architecture.vision:
        flags += ["--mm-encoder-attn-backend", "TORCH_SDPA"]
    if on_card and "linear_num_key_heads" in architecture.settings:
        flags += ["--gdn-prefill-backend", "triton"]
    if on_card and architecture.settings.get("num_experts_per_tok"):
        flags += ["--moe-backend", "triton"]
    return flags


def try_trainer(server, model):
    with crosscard.VLLMSync(server.url, address=server.address, delta=True, check=None, timeout=120) as sync:
        next(models.training_steps(model, 2e-2))
        wrong = sync.check(model)
        sync.send(model)
        next(models.training_steps(model, 3e-6))
        report = sync.send(model)
        for _ in range(2):  # the first warms up
            started = time.perf_counter()
            (gap,) = check.measure(model, sync._servers, sync._policy.noise)()
            seconds = time.perf_counter() - started
    reason = next(iter(report.fallback.values()), report.dense_reason)
    note = reason or ("copies renewed" if "again after each sync" in server.log else "")
    if not gap.typical <= gap.allowed < wrong:
        note = "FAILED: " + ("a wrong policy would pass" if gap.typical <= gap.allowed else "the check objects")
    with crosscard.VLLMSync(server.url, address=server.address, check="raise") as sync:
        try:
            sync.send(model)
        except crosscard.MismatchError as error:
            note = f"FAILED: {error}"
    figures = {"gap": gap.mean, "typical": gap.typical, "allowed": gap.allowed, "wrong": wrong}
    row = {"sync": "fallback" if report.fallback else report.mode, "check ms": f"{seconds * 1e3:.0f}", "note": note}
    return row | {name: f"{value:.2g}" for name, value in figures.items()}


def run_case(case, folder, on_card):
    """In a process of its own. Each row goes to a file as soon as it is known."""
    with open(folder / "trainer.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    name, _, precision = case.partition(":")
    device = torch.accelerator.current_accelerator() if on_card else "cpu"
    dtype = torch.bfloat16 if precision else torch.float32
    path = architectures.save(name, folder / "model", processor=True)
    flags = flags_for(name, precision or "bf16", on_card)
    variables = {"OMP_NUM_THREADS": "1", "VLLM_USE_DEEP_GEMM": "0"}
    server = serving.Served(path, folder, *flags, address=folder / "sync", on_card=on_card, **variables).start()
    try:
        trainers = {architectures.ARCHITECTURES[name].kind: architectures.load(path, dtype).to(device)}
        if name in TEXT_ONLY:
            trainers["text-only trainer"] = architectures.load(path, dtype, text_only=True).to(device)
            next(models.training_steps(trainers["text-only trainer"], 1e-2))  # or it would equal the first
        server.wait()
        for kind, model in trainers.items():
            row = {"case": case, "kind": kind} | try_trainer(server, model)
            with open(folder / "rows", "a") as rows:
                print(json.dumps(row), file=rows)
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        server.kill()


def supervise(case, context, arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = context.Process(target=run_case, args=(case, folder, arguments.card))
        process.start()
        process.join(arguments.timeout)
        if late := process.is_alive():
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
        rows = [json.loads(line) for path in folder.glob("rows") for line in path.read_text().splitlines()]
        if late or process.exitcode:
            rows.append({"case": case, "note": f"FAILED: {'timed out' if late else 'see its log'}"})
        if any(row["note"].startswith("FAILED") for row in rows):
            arguments.logs.mkdir(parents=True, exist_ok=True)
            logs = [path.read_text(errors="replace") for path in sorted(folder.glob("*.log"))]
            (arguments.logs / f"{case.replace(':', '-')}.log").write_text("\n".join(logs))
        return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--card", action="store_true", help="serve and train on the first card, not on the CPU")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each case")
    parser.add_argument("--logs", type=Path, default=Path("architecture-logs"), help="where failures' logs go")
    arguments = parser.parse_args()
    for name, _, precision in (case.partition(":") for case in arguments.cases):
        if name not in architectures.ARCHITECTURES or (precision or "bf16") not in PRECISIONS:
            parser.error(f"choose from {', '.join(architectures.ARCHITECTURES)}, with {', '.join(PRECISIONS)}")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.modeling_utils", "crosscard.serving.client"])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(lambda case: supervise(case, context, arguments), arguments.cases or CASES)
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        failed = False
        for row in (row for rows in results for row in rows):
            print(f"| {' | '.join(row.get(column, '')[:160] for column in COLUMNS)} |", flush=True)
            failed |= row["note"].startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
