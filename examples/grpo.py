"""GRPO with generation on a vLLM server. One line, `crosscard.enable_trl()`, sets this apart from any TRL script.

crosscard run --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 512" --server-cards 1 \
              --trainer "python examples/grpo.py" --trainer-cards 0
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import crosscard

TOPICS = ["the sea", "a city at night", "an old dog", "rain", "a train", "bread", "the moon", "a garden"]


def reward_short_words(completions, **_):
    """Needs no model and no labels, and varies enough within a group to give a gradient."""
    texts = [completion[0]["content"] for completion in completions]
    return [-len(text) / max(1, len(text.split())) for text in texts]


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Train a model to use short words.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one the server serves")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--output", default="grpo-output")
    options = parser.parse_args(arguments)

    crosscard.enable_trl()

    on_card = torch.accelerator.is_available()
    config = GRPOConfig(
        output_dir=options.output,
        use_vllm=True,
        vllm_mode="server",
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=16,
        bf16=on_card,
        use_cpu=not on_card,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = [[{"role": "user", "content": f"Write one sentence about {topic}."}] for topic in TOPICS]
    trainer = GRPOTrainer(
        model=options.model,
        reward_funcs=reward_short_words,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
