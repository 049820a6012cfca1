"""Models for the tests: two real ones, and tiny random ones of each architecture."""

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "vocab_size": 500,  # vLLM pads this
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ARCHITECTURES = {
    "qwen": ("qwen2", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}),
}
QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "vocab_size": 151936,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
SMOL_SIZES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}


def save_tiny(kind, folder, tokenizer=False, words=False, **changes):
    """With a real `tokenizer`, or one whose `words` are only the numbers of the 500 tokens.

    The first word is a letter, so that a server's warm-up prompt has some tokens.
    """
    from tokenizers import Tokenizer
    from tokenizers.models import BPE
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    architecture, settings = _ARCHITECTURES[kind]
    settings = _SIZES | settings
    if tokenizer:
        real = AutoTokenizer.from_pretrained(SMOL)
        real.save_pretrained(folder)
        settings["vocab_size"] = len(real)
    if words:
        numbers = Tokenizer(
            BPE({f"w{number}" if number else "e": number for number in range(settings["vocab_size"])}, [])
        )
        PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="w2").save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def load(path, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype).eval()


def training_steps(model, learning_rate):
    """Takes one AdamW step on real gradients each time it is advanced."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    generator = torch.Generator().manual_seed(0)
    while True:
        tokens = torch.randint(3, 500, (1, 12), generator=generator).to(model.device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


@torch.no_grad()
def logprobs(model, tokens):
    """Each token's log-probability after those before it."""
    tokens = torch.tensor(tokens, device=model.device)
    return model(tokens[None]).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()
