"""Whether GRPO learns as well overlapped as in turn, by steps and by the clock.

    python benchmarks/learning.py [--chart docs/learning.png]

A tiny model with random weights is given a word that names one of four sets of words. Its reward is the share of its
own words that are in that set. It runs on the CPU, with each role on cores of its own, and one server for all runs.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from crosscard.bench.grpo.command import cores_of_roles, pinned
from crosscard.bench.grpo.tokenizer import save_tokenizer, words
from crosscard.bench.vllm.command import memory_flags, serve

CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "dtype": "float32",
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
WORDS = list(islice(words(), 36))
SETS = {f" {WORDS[number]}": set(WORDS[9 * number :][:9]) for number in range(4)}
SAMPLES, TOKENS = 16, 12
GOAL, WINDOW = 0.8, 5
# Whether it overlaps, and its vllm_importance_sampling_mode.
WAYS = {
    "in turn": (False, "sequence_mask"),
    "overlapped": (True, "token_truncate"),
    "overlapped, sequence_mask": (True, "sequence_mask"),
}
COLOURS = "#6b7480", "#0b6bcb", "#e08a1e"


def reward(prompts, completions, **_):
    return [
        sum(word in SETS[p] for word in text.split()) / TOKENS for p, text in zip(prompts, completions, strict=True)
    ]


def train(way, seed, steps, learning_rate):
    """Each step's reward, the seconds from the start of `train()`, and the share of ratios that TRL masked or cut."""
    import torch
    from datasets import Dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    import crosscard

    class Note(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "reward" in logs:
                run["reward"].append(logs["reward"])
                run["seconds"].append(time.perf_counter() - started)
                run["changed"].append(logs["sampling/frac_modified_importance_sampling_ratio"])

    overlap, mode = WAYS[way]
    crosscard.enable_trl(overlap=overlap)
    torch.manual_seed(seed)
    config = GRPOConfig(
        output_dir="output",
        use_vllm=True,
        vllm_mode="server",
        seed=seed,
        max_steps=steps,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=SAMPLES,
        num_generations=8,
        max_completion_length=TOKENS,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("./"))
    prompts, tokenizer = Dataset.from_dict({"prompt": [*SETS] * steps}), AutoTokenizer.from_pretrained("./")
    trainer = GRPOTrainer(model, reward, config, prompts, processing_class=tokenizer, callbacks=[Note()])
    trainer.vllm_importance_sampling_mode = mode  # only now, as an overlap replaces sequence_mask
    run, started = {"reward": [], "seconds": [], "changed": []}, time.perf_counter()
    trainer.train()
    return run


def train_all(seeds, steps, learning_rate):
    train("in turn", 0, 3, learning_rate)  # so that no way pays for the first calls
    runs = {way: [] for way in WAYS}
    for seed in range(seeds):
        for way in WAYS:
            runs[way].append(train(way, seed, steps, learning_rate))
    Path("runs.json").write_text(json.dumps(runs))


def launch(folder, seeds, steps):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_tokenizer(folder, CONFIG["vocab_size"])
    trainer = [sys.executable, os.path.abspath(__file__), "--as-trainer", *sys.argv[1:]]
    server = [*serve(), *memory_flags(SAMPLES), "--load-format", "dummy", "--dtype", "float32", "--enforce-eager"]
    trainer, server = map(shlex.join, map(pinned, (trainer, server), cores_of_roles()))
    command = [sys.executable, "-m", "crosscard", "run", "--device", "cpu", "--trainer", trainer, "--server", server]
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=1800 + 10 * seeds * steps,
    )
    if ended.returncode:
        sys.exit(ended.stdout.decode(errors="replace")[-6000:])
    return json.loads((folder / "runs.json").read_text())


def smoothed(rewards):
    return [statistics.fmean(rewards[max(0, end - WINDOW) : end]) for end in range(1, len(rewards) + 1)]


def report(runs):
    print(f"| | Steps to a reward of {GOAL} | Seconds to it | Last reward | Ratios masked or cut |\n{'|---' * 5}|")
    for way, seeds in runs.items():
        reached = [next((at for at, each in enumerate(smoothed(run["reward"])) if each >= GOAL), None) for run in seeds]
        cells = (
            ["never" if at is None else str(at + 1) for at in reached],
            ["never" if at is None else f"{run['seconds'][at]:.1f}" for at, run in zip(reached, seeds, strict=True)],
            [f"{smoothed(run['reward'])[-1]:.2f}" for run in seeds],
            [f"{statistics.fmean(each for run in seeds for each in run['changed']):.1%}"],
        )
        print(f"| {way} | {' | '.join(map(', '.join, cells))} |")


def draw(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for (way, seeds), colour in zip(runs.items(), COLOURS, strict=True):
        for number, run in enumerate(seeds):
            rewards, style = smoothed(run["reward"]), {"color": colour, "linewidth": 1}
            by_steps.plot(range(1, len(rewards) + 1), rewards, **style)
            by_time.plot(run["seconds"], rewards, label=None if number else way, **style)
    for axes, unit in (by_steps, "Steps"), (by_time, "Seconds"):
        axes.axhline(GOAL, color="black", linewidth=0.5, linestyle=":")
        axes.set_xlabel(unit)
        axes.spines[["top", "right"]].set_visible(False)
    by_steps.set_ylabel(f"Reward, mean of {WINDOW} steps")
    by_time.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--chart", type=Path, help="a .png or .svg file")
    parser.add_argument("--as-trainer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.seeds, options.steps) < 1:
        parser.error(f"--seeds is {options.seeds} and --steps is {options.steps}. Give 1 or more of each.")
    if options.as_trainer:
        return train_all(options.seeds, options.steps, options.learning_rate)
    with tempfile.TemporaryDirectory() as folder:
        runs = launch(Path(folder), options.seeds, options.steps)
    report(runs)
    if options.chart:
        draw(runs, options.chart)


if __name__ == "__main__":
    main()
