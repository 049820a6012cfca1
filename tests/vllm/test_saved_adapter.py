"""All that a saved adapter's file holds is loaded, or refused by name. No server runs here."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosscard import MismatchError
from crosscard.policy.reading import Reading, digest
from crosscard.sync.format.manifest import parse_manifest
from tests.vllm import models

pytestmark = pytest.mark.vllm  # whose environment has PEFT
HEAD = "base_model.model.lm_head.weight"
TOKENS = [3, 499, 7, 120, 8]


@pytest.fixture
def saved(tmp_path):
    """Returns a function that saves an adapter, changes its file, and gives its model and a way to load it."""
    from peft import LoraConfig, get_peft_model

    from crosscard.checkpoint.adapter import load_adapter

    def saved(kind="qwen", tokens=500, change=lambda tensors: tensors, **settings):
        base = models.load(models.save_tiny(kind, tmp_path / "base"))
        base.resize_token_embeddings(tokens, mean_resizing=False)
        base.get_input_embeddings().weight.data[100:] += 1
        config = LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings)
        model, file = get_peft_model(base, config).eval(), tmp_path / "adapter" / "adapter_model.safetensors"
        model.save_pretrained(file.parent, save_embedding_layers=True)
        save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)
        return model, lambda: load_adapter(file.parent, str(tmp_path / "base"))

    return saved


def unwrapped(tensors):
    return {name.replace(".base_layer", ""): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": 510},
        {"tokens": 510, "kind": "tied"},
        {"tokens": 510, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"tokens": 510, "trainable_token_indices": [505]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "change": unwrapped},
    ],
)
def test_saved_embeddings_are_loaded(options, saved):
    model, load = saved(**options)
    assert torch.equal(models.logprobs(load(), TOKENS), models.logprobs(model, TOKENS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda tensors: tensors | {"v_head.weight": torch.ones(3)}}, "do not both have 'v_head.weight'"),
        ({"change": lambda tensors: tensors | {HEAD: torch.ones(500, 64)}, "kind": "tied"}, "differs from another"),
        ({"change": lambda tensors: [tensors.pop(HEAD), tensors][1], "tokens": 510}, "does not hold 'lm_head'"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(options, message, saved):
    with pytest.raises(MismatchError, match=message):
        saved(**options)[1]()


def test_a_base_that_lacks_a_tensor_is_not_filled_in_at_random(saved, tmp_path):
    _, load = saved()
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "base" / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    with pytest.raises(MismatchError, match=r"lacks 'model\.norm\.weight'"):
        load()


def test_verify_compares_the_base_under_an_adapter(saved):
    from crosscard.checkpoint.verify import verify_adapter

    model, load = saved()
    assert verify_adapter(load(), lambda name: True, Holding(model), lambda *shown: shown[-1]).equal
    model.get_input_embeddings().weight.data[100] += 1
    model.get_base_model().model.norm.weight.data[0] += 1
    verdict = verify_adapter(load(), lambda name: True, Holding(model), lambda *shown: shown[-1])
    assert verdict.tensors.different == ["model.embed_tokens.weight", "model.norm.weight"]


class Holding:
    """A server whose one worker holds a PEFT model's adapter and its base."""

    def __init__(self, model):
        from crosscard.integrations.peft.adapter import Adapter

        self._halves = dict(Adapter(model, str).tensors(torch.float32))
        self._base = unwrapped(model.get_base_model().state_dict())
        self.status = SimpleNamespace(adapter=SimpleNamespace(in_use=True, dtype="torch.float32"))

    def inspect(self):
        return self.status

    def ask(self, call):
        held = {
            spec.name: self._base[spec.name] for spec in call.manifest and parse_manifest(call.manifest)
        } or self._halves
        held = {name: each.contiguous() for name, each in held.items()}
        readings = [
            Reading(name, str(each.dtype), tuple(each.shape), each.stride(), 0, digest(each, each.dtype))
            for name, each in held.items()
        ]
        return SimpleNamespace(readings=readings, status=self.status)
