"""Syncs small random models of popular architectures to real vLLM servers, and sees that no check objects.

    python benchmarks/architectures.py --card --jobs 16 [CASE ...]

A case is ARCHITECTURE:PRECISION, the server's. Its trainers take turns at one server, each with the default checks:

- lora: an adapter on all linear layers, zero and then trained. Where the server cannot take it, it is merged.
- qlora: the same over a 4-bit base, on the layers of attention. It needs bitsandbytes.
- mended: lora, over a base with new embedding rows and one changed layer. It must be refused under fp8.
- full: a large step and then a small one, in float32 for a bf16 server and else in bf16.

A cell gives the widest of several checks, as a share of what is allowed. `wrong` is the same before the full trainer's
first sync, and must exceed 1. A vision-language case needs torchvision, and may sync a text-only trainer too.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import torch

import crosscard
from crosscard.trainer import check

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' models and servers

from tests.lora.adapters import step
from tests.vllm import architectures, models, serving

PRECISIONS = {
    "bf16": ("--dtype", "bfloat16"),
    "fp16": ("--dtype", "float16"),
    "fp8": ("--dtype", "bfloat16", "--quantization", "fp8"),
}
REFUSED_BY_VLLM = ("gemma2:fp16", "gemma3:fp16")
CASES = [f"{name}:{precision}" for precision in PRECISIONS for name in architectures.ARCHITECTURES]
CASES = [case for case in CASES if case not in REFUSED_BY_VLLM]
TEXT_ONLY = ("gemma3", "qwen3_5")
CARD_FLAGS = ("--enforce-eager", "--gpu-memory-utilization", "0.02")
VISION_FLAGS = ("--skip-mm-profiling", "--limit-mm-per-prompt", '{"image": 1, "video": 0}')
COLUMNS = ("case", "lora", "qlora", "mended", "full", "text-only", "wrong", "note")
CHECKS = 4


def takes_adapters(path):
    from vllm.config import ModelConfig
    from vllm.model_executor.models import registry, supports_lora

    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        config = ModelConfig(path, skip_tokenizer_init=True)
        return supports_lora(config.registry.resolve_model_cls(config.architectures, config)[0])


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


def widest(sync, model):
    (server,) = sync.servers
    gaps = [check.gap_of(model, check.ask(server, model, seed), sync.policy.noise) for seed in range(100, 100 + CHECKS)]
    return max(max(gap.scoring, gap.decoding) / gap.allowed for gap in gaps)


def connect(server):
    return crosscard.VLLMSync(server.url, address=server.address, delta=True, timeout=150)


def try_adapter(server, base, targets="all-linear"):
    import peft

    refused = ["out_proj"] if base.config.model_type == "falcon_h1" else None  # by PEFT
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, exclude_modules=refused)
    )
    with connect(server) as sync:
        sent = len(sync.send(model).repaired)
        sync.send(step(model))
        way = "alone" if sync.model_name == "crosscard-adapter" else "merged"
        return f"{widest(sync, model):.2f} {way}" + f" +{sent}" * bool(sent)


def try_mended(server, base, quantised):
    weights = [each for each in base.get_decoder().parameters() if each.ndim == 2]
    for tensor in base.get_input_embeddings().weight, weights[-1]:
        tensor.data[:20].normal_(0, 0.1)
    try:
        cell = try_adapter(server, base, attention_of(base))
    except crosscard.MismatchError as error:
        if quantised and "base is not the trainer's" in str(error):
            return "refused"
        raise
    return f"FAILED: accepted, {cell}" if quantised and "alone" in cell else cell


def try_full(server, model, row):
    if server.paused:
        return "FAILED: an earlier check stopped the server"
    with connect(server) as sync:
        next(models.training_steps(model, 2e-2))
        sync.wait_for_servers()
        answer = check.ask(sync.servers[0], model)
        sync.send(model)
        wrong = check.gap_of(model, answer, sync.policy.noise)
        row.setdefault("wrong", "FAILED: passes" if wrong.passes else f"{wrong.scoring / wrong.allowed:.0f}")
        next(models.training_steps(model, 3e-6))
        report = sync.send(model)
        return f"{widest(sync, model):.2f} {'fallback' if report.fallback else report.mode}"


def attention_of(model):
    """What any server adapts, whatever the towers are called."""
    text = set(model.get_decoder().modules())
    layers = (name for name, each in model.named_modules() if each in text and isinstance(each, torch.nn.Linear))
    return [name for name in layers if ".self_attn." in name]


def in_four_bits(path, device):
    import transformers as hf

    four = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    kind = type(architectures.load(path))
    # Mamba's layers read their projections' weights, so users leave those whole.
    four.llm_int8_skip_modules = ["lm_head", ".*mamba", ".*router", ".*gate$"]
    return kind.from_pretrained(path, quantization_config=four, dtype=torch.bfloat16, device_map={"": device})


def run_case(case, folder, on_card):
    """In a process of its own. Each cell goes to a file as soon as it is known."""
    with open(folder / "trainer.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    name, _, precision = case.partition(":")
    device = torch.accelerator.current_accelerator() if on_card else "cpu"
    dtype = torch.float32 if precision == "bf16" else torch.bfloat16
    path = architectures.save(name, folder / "model", processor=True)
    # In a process of its own, as vLLM puts its own config classes in the place of Transformers'.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
        lora = apart.submit(takes_adapters, path).result()
    flags = [*flags_for(name, precision, on_card), *["--enable-lora"] * lora]
    variables = {"OMP_NUM_THREADS": "1", "VLLM_USE_DEEP_GEMM": "0"} | serving.ONE_PROCESS
    server = serving.Served(path, folder, *flags, address=folder / "sync", on_card=on_card, **variables).start()

    def load(**options):
        return architectures.load(path, dtype, **options).to(device)

    def qlora():
        base = in_four_bits(path, device)
        return try_adapter(server, base, attention_of(base))

    row = {"case": case}
    trainers = {"qlora": qlora} if lora else {}
    trainers["mended"] = lambda: try_mended(server, load(), precision == "fp8")
    trainers["lora"] = lambda: try_adapter(server, load())  # which may merge, and so comes after those that cannot
    trainers["full"] = lambda: try_full(server, load(), row)
    if name in TEXT_ONLY:
        trainers["text-only"] = lambda: try_full(server, load(text_only=True), row)
    try:
        server.wait()
        for kind, trainer in trainers.items():
            try:
                row[kind] = trainer()
            except Exception as error:
                traceback.print_exc()
                row[kind] = f"FAILED: {type(error).__name__}: {error}"
            (folder / "row").write_text(json.dumps(row))
    finally:
        server.kill()


def has_failed(row):
    """A check's share above 1 counts, though it takes two in a row to stop a run."""
    shares = (row.get(column, "0").split()[0] for column in COLUMNS[1:6])
    return "FAILED" in "".join(row.values()) or any(each != "refused" and not float(each) <= 1 for each in shares)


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
        row = next((json.loads(path.read_text()) for path in folder.glob("row")), {"case": case})
        if late or process.exitcode:
            row["note"] = f"FAILED: {'timed out' if late else 'see its log'}"
        if has_failed(row):
            arguments.logs.mkdir(parents=True, exist_ok=True)
            logs = [path.read_text(errors="replace") for path in sorted(folder.glob("*.log"))]
            (arguments.logs / f"{case.replace(':', '-')}.log").write_text("\n".join(logs))
        return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--card", action="store_true", help="serve and train on the first card, not on the CPU")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each case")
    parser.add_argument("--logs", type=Path, default=Path("architecture-logs"), help="where failures' logs go")
    arguments = parser.parse_args()
    for name, _, precision in (case.partition(":") for case in arguments.cases):
        if name not in architectures.ARCHITECTURES or precision not in PRECISIONS:
            parser.error(f"choose from {', '.join(architectures.ARCHITECTURES)}, with {', '.join(PRECISIONS)}")
    if not arguments.card:
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.modeling_utils", "crosscard.trainer.sync", "peft", "vllm.config"])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(lambda case: supervise(case, context, arguments), arguments.cases or CASES)
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        failed = False
        for row in results:
            print(f"| {' | '.join(row.get(column, '')[:160] for column in COLUMNS)} |", flush=True)
            failed |= has_failed(row)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
