"""GRPO on a vLLM server. One line, `crosscard.enable_trl(overlap=True)`, sets it apart from any TRL script.

crosscard run --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 512" --server-cards 1 \
              --trainer "python examples/grpo.py" --trainer-cards 0

For LoRA, give the script `--lora 16`. With `crosscard run --lora` as well, only the adapter is sent.
"""

import argparse

import torch
from datasets import Dataset
from transformers import BitsAndBytesConfig
from trl import GRPOConfig, GRPOTrainer

import crosscard

TOPICS = ["the sea", "a city at night", "an old dog", "rain", "a train", "bread", "the moon", "a garden"]


def reward_short_words(completions, **_):
    """Needs no model and no labels, and varies enough within a group to give a gradient."""
    texts = [completion[0]["content"] for completion in completions]
    return [-len(text) / max(1, len(text.split())) for text in texts]


def lora_config(rank):
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def model_options(qlora, on_card):
    """A frozen base needs no float32, which is TRL's default."""
    dtype = torch.bfloat16 if on_card else torch.float32
    if not qlora:
        return {"dtype": dtype}
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"dtype": dtype, "quantization_config": four_bits}


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Train a model to use short words.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one the server serves")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, help="1e-5, or 1e-4 with --lora")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train a LoRA adapter on all linear layers")
    parser.add_argument("--4bit", dest="qlora", action="store_true", help="with --lora: QLoRA; needs bitsandbytes")
    parser.add_argument("--in-turn", action="store_true", help="generate each batch only when it is needed")
    parser.add_argument("--output", default="grpo-output")
    options = parser.parse_args(arguments)
    if options.qlora and not options.lora:
        parser.error("--4bit needs --lora")

    crosscard.enable_trl(overlap=not options.in_turn)

    on_card = torch.accelerator.is_available()
    config = GRPOConfig(
        output_dir=options.output,
        use_vllm=True,
        vllm_mode="server",
        max_steps=options.steps,
        learning_rate=options.learning_rate or (1e-4 if options.lora else 1e-5),
        model_init_kwargs=model_options(options.qlora, on_card) if options.lora else None,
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
        peft_config=lora_config(options.lora) if options.lora else None,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
