"""Times the first sync of 1.5B into a fresh compiled vLLM, with every proof, and then the later ones.

    python -m benchmarks.first_sync

It needs a card, which both sides share. Run it from two checkouts to compare them.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import crosscard
from tests.lora.adapters import step
from tests.vllm import models, serving

REPEATS = 25


def start(folder, *more):
    with torch.device(torch.accelerator.current_accelerator()):
        path = models.save_tiny("qwen", folder / "model", **models.QWEN_1_5B, max_position_embeddings=1024)
    torch.accelerator.empty_cache()
    flags = [*serving.BACKEND, "--enable-lora", "--max-lora-rank", "16", "--skip-tokenizer-init", *more]
    return serving.Served(path, folder, *flags, address=folder / "sync", on_card=True)


def timed(sync, model):
    torch.accelerator.synchronize()
    time.sleep(0.05)
    started = time.perf_counter()
    sync.send(model)
    return time.perf_counter() - started


def measure(server):
    import peft

    base = models.load(server.model, torch.bfloat16).to(torch.accelerator.current_accelerator())
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for lora in "adapter", "merge":
        with crosscard.VLLMSync(server.url, address=server.address, lora=lora) as sync:
            first = timed(sync, model)
            later = statistics.median(timed(sync, step(model, 1e-5)) for _ in range(REPEATS))
        print(f"{lora}: the first sync took {first:.2f} s, and later ones {later * 1e3:.2f} ms", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, start(Path(name)) as started:
        measure(started)
