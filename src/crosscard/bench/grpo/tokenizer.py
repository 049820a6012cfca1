"""A byte-level BPE tokenizer of any size, so that a generated model needs no download."""

import json
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

_END, _SPACE = "<|endoftext|>", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


def words() -> Iterator[str]:
    """The shortest first. After a space, each that the tokenizer has room for is one token."""
    return ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))


def save_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [_END, _SPACE, *ascii_lowercase]
    merges = [(_SPACE + word[:-1], word[-1]) for word in islice(words(), size - len(tokens))]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "pad_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
