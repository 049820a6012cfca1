"""The largest model that trains and syncs on a card of a given size. Needs transformers, peft and bitsandbytes.

    python -m benchmarks.what_fits --device cuda [--vllm [--server-flags='--quantization fp8']]

Each row is a process whose allocator is capped. It trains a Qwen shape with random weights, with AdamW and gradient
checkpointing, and after each step syncs to a bf16 receiver in host memory, with the sender's default settings.

    full    fp32 weights under bf16 autocast; the model is sent
    LoRA    a bf16 base, and rank 16 on all linear layers; the merged weights are sent
    QLoRA   the same adapter on a 4-bit base; the adapter is sent

With --vllm the receiver is a vLLM server on the same card, under the same cap, with a KV cache of 1 GiB. It
answers eight requests after each sync. "Server" is the most that its allocator held.

"Training" is the peak before the first sync, and "with syncs" the peak of all. "Sync's own" is the most that a sync
held beyond the model and its optimiser, the snapshot included. A method stops at the first size that does not fit.
On the CPU nothing is capped or measured: `--device cpu --sizes tiny` only tries the script.
"""

import argparse
import contextlib
import importlib.util
import logging
import multiprocessing
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import peft
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

import crosscard
from crosscard.integrations.peft.merged import MergedWeights

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
SIZES = {
    "tiny": ("qwen2", True, 128, 128, 2, 4, 2, 32, 512),
    "0.5B": ("qwen2", True, 896, 4864, 24, 14, 2, 64, 151936),
    "0.6B": ("qwen3", True, 1024, 3072, 28, 16, 8, 128, 151936),
    "1.5B": ("qwen2", True, 1536, 8960, 28, 12, 2, 128, 151936),
    "3B": ("qwen2", True, 2048, 11008, 36, 16, 2, 128, 151936),
    "4B": ("qwen3", True, 2560, 9728, 36, 32, 8, 128, 151936),
    "7B": ("qwen2", False, 3584, 18944, 28, 28, 4, 128, 152064),
    "8B": ("qwen3", False, 4096, 12288, 36, 32, 8, 128, 151936),
    "14B": ("qwen2", False, 5120, 13824, 48, 40, 8, 128, 152064),
    "32B": ("qwen2", False, 5120, 27648, 64, 40, 8, 128, 152064),
}
LEARNING_RATES = {"full": 1e-6, "LoRA": 1e-5, "QLoRA": 1e-5}
SYNCS = 4  # the second may take the snapshot, and the third shows whether training can spare it


class Meter:
    """A card's allocator, in GB."""

    def __init__(self, device, cap):
        self.card = None if device == "cpu" else torch.get_device_module(device)
        if self.card:
            self.card.set_per_process_memory_fraction(
                min(1.0, cap * 1e9 / self.card.get_device_properties(0).total_memory)
            )

    def held(self):
        return self.card.memory_allocated() / 1e9 if self.card else 0.0

    def take_peak(self):
        """The peak since the last call."""
        if not self.card:
            return 0.0
        peak = self.card.max_memory_allocated()
        self.card.reset_peak_memory_stats()
        return peak / 1e9


def config_of(size):
    family, tied, *numbers = SIZES[size]
    fields = dict(zip(FIELDS.split(), numbers, strict=True))
    return AutoConfig.for_model(
        family, architectures=[f"{family.title()}ForCausalLM"], tie_word_embeddings=tied, **fields
    )


def build(size, method, device):
    """Fills one layer at a time, so that a 4-bit model never exists in 16 bits."""
    config = config_of(size)
    dtype = torch.float32 if method == "full" else torch.bfloat16
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config)
    for name, module in list(model.named_modules()):
        if config.tie_word_embeddings and name == "lm_head":
            module.weight = model.get_input_embeddings().weight
            continue
        for key, empty in list(module.named_parameters(recurse=False)):
            values = torch.empty(empty.shape, dtype=dtype, device=device).normal_("norm" in name, 0.02)
            setattr(module, key, torch.nn.Parameter(values))
        if method == "QLoRA" and isinstance(module, torch.nn.Linear) and name != "lm_head":
            model.set_submodule(name, quantised(module, device))
            module.weight = None
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": False})
    if method == "full":
        return model
    model.is_loaded_in_4bit = method == "QLoRA"  # by which PEFT chooses its layers
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def quantised(linear, device):
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, quant_type="nf4", device="meta")
    layer.weight = Params4bit(linear.weight.data, quant_type="nf4", module=layer).to(device)
    layer.bias = linear.bias
    return layer


def trained_in(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


class IntoHost:
    """A bf16 `Receiver` in host memory."""

    def __init__(self, size, method, options, folder, stack):
        self.method, self.address, self.stack = method, f"{folder}/sync", stack

    def connect(self, model):
        self.weights = {"full": type(model).state_dict, "LoRA": MergedWeights, "QLoRA": trained_in}[self.method](model)
        self.held = {name: torch.zeros(each.shape, dtype=torch.bfloat16) for name, each in self.weights.items()}
        self.thread = self.stack.enter_context(ThreadPoolExecutor(1))
        self.sender = self.stack.enter_context(crosscard.Sender(self.address, timeout=300))
        self.receiver = self.stack.enter_context(crosscard.Receiver(self.address, self.held, timeout=300))

    def sync(self):
        received = self.thread.submit(self.receiver.receive)
        report = self.sender.send(self.weights)
        received.result(300)
        return report

    def finish(self):
        if not all(torch.equal(each.to("cpu", torch.bfloat16), self.held[name]) for name, each in self.weights.items()):
            raise SystemExit(f"The receiver does not hold the weights of {self.method}.")
        return ""


class IntoServer:
    """A capped vLLM server, which starts while the trainer does. Its base is random, so the two behave differently."""

    def __init__(self, size, method, options, folder, stack):
        from tests.vllm import serving

        config_of(size).save_pretrained(folder)
        flags = [*serving.BACKEND, "--load-format", "dummy", "--dtype", "bfloat16", "--skip-tokenizer-init"]
        flags += ["--worker-extension-cls", "benchmarks.capped.Extension", "--max-model-len", str(options.tokens)]
        flags += ["--enable-lora", "--max-lora-rank", "16"] * (method == "QLoRA")
        flags += ["--kv-cache-memory-bytes", "1G", *shlex.split(options.server_flags)]
        on_card, self.options, self.stack = options.device != "cpu", options, stack
        self.server = serving.Served(folder, folder, *flags, on_card=on_card, CAP_GB=str(options.cap)).start()
        stack.callback(self.server.kill)

    def connect(self, model):
        try:
            self.server.wait()
        except RuntimeError:
            if "OutOfMemoryError" in self.server.log:
                raise torch.OutOfMemoryError from None
            raise
        self.model = model
        self.client = self.stack.enter_context(crosscard.VLLMSync(self.server.url, timeout=300, check=None))

    def sync(self):
        report = self.client.send(self.model)
        prompts = torch.randint(self.model.config.vocab_size, (8, self.options.tokens // 2)).tolist()
        body = {"model": self.client.model_name, "prompt": prompts, "max_tokens": 16, "ignore_eos": True}
        if self.server.post("/v1/completions", body)["usage"]["completion_tokens"] != 8 * 16:
            raise SystemExit("The server did not answer in full.")
        return report

    def finish(self):
        (memory,) = self.server.rpc("memory")
        return f"{memory['peak']:.2f} of {memory['cap']:.2f}" if memory else ""


def measure(size, method, options):
    """A row's cells, or None if the card ran out of memory."""
    logging.basicConfig()
    logging.getLogger("crosscard").setLevel(logging.INFO)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            receiver = (IntoServer if options.vllm else IntoHost)(size, method, options, folder, stack)
            return train_and_sync(size, method, options, receiver)
    except (torch.OutOfMemoryError, crosscard.ResourceError):
        return None


def train_and_sync(size, method, options, receiver):
    torch.manual_seed(0)
    meter = Meter(options.device, options.cap)
    model = build(size, method, options.device)
    optimizer = torch.optim.AdamW(trained_in(model).values(), lr=LEARNING_RATES[method], fused=True)

    def step():
        tokens = torch.randint(model.config.vocab_size, (options.batch, options.tokens), device=options.device)
        with torch.autocast(options.device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()  # the first with the optimiser's state in place
    at_rest, training = meter.held(), meter.take_peak()
    receiver.connect(model)
    meter.take_peak()
    peaks, own = [training], []
    for number in range(SYNCS):
        # In between, the sender must see the peak of a step, from which it decides on the snapshot.
        alone = number in (0, SYNCS - 1)
        if number:
            step()
        if alone:
            peaks.append(meter.take_peak())
        report = receiver.sync()
        if alone:
            peaks.append(meter.take_peak())
            own.append(peaks[-1] - at_rest)
    server = receiver.finish()
    share = "" if report.changed is None else f", {report.changed:.1%} changed"
    last = report.mode + share + (f": {report.dense_reason}" if report.dense_reason else "")
    figures = [f"{each:.2f}" if meter.card else "" for each in (training, max(peaks), max(own))]
    return [f"{report.dense_bytes / 1e9:.2f}", *figures, server, last]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--device", default="xpu" if torch.xpu.is_available() else "cuda", choices=["cpu", "cuda", "xpu"]
    )
    parser.add_argument("--cap", type=float, default=12, help="GB, of 10^9 bytes; the rest of 12 GiB is for the driver")
    parser.add_argument("--methods", nargs="+", default=list(LEARNING_RATES), choices=list(LEARNING_RATES))
    parser.add_argument("--sizes", nargs="+", default=list(SIZES)[1:], choices=list(SIZES))
    parser.add_argument("--batch", type=int, default=1, help="sequences in a step")
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    parser.add_argument("--vllm", action="store_true", help="sync into a vLLM server under the same cap")
    parser.add_argument("--server-flags", default="", help="with --vllm, more flags for `vllm serve`")
    options = parser.parse_args()
    print(
        "| Method | Size | Weights sent, GB | Training, GB | With syncs, GB | Sync's own, GB | Server, GB | Last sync |"
    )
    print("|---|---|--:|--:|--:|--:|--:|---|")
    verdicts = []
    for method in options.methods:
        if method == "QLoRA" and not importlib.util.find_spec("bitsandbytes"):
            verdicts.append("QLoRA: not measured, as bitsandbytes is not installed")
            continue
        largest = "none"
        for size in options.sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(measure, size, method, options).result(1800)
            print(f"| {method} | {size} | {' | '.join(cells or ['', '', '', '', '', 'out of memory'])} |", flush=True)
            if cells is None:
                break
            largest = size
        verdicts.append(f"{method}: {largest}")
    if options.device != "cpu":
        print(f"\nThe largest that fits in {options.cap:g} GB, with {options.batch} x {options.tokens} tokens a step:")
        print(*verdicts, sep="\n")


if __name__ == "__main__":
    main()
