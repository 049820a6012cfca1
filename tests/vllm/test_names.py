"""Models whose tensors Transformers names, stacks or keeps otherwise than vLLM does. No server runs here."""

import sys
from unittest import mock

import pytest
import torch

from crosscard import MismatchError
from crosscard.checkpoint.verify import compare
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.model.fit import fit
from crosscard.model.readback import gaps, read_back
from crosscard.sync.weights import manifest_of
from tests.vllm import architectures
from tests.vllm.architectures import ARCHITECTURES, Architecture
from tests.vllm.test_routes import CPU, assert_same, build, checkpoint, write  # noqa: F401

pytestmark = pytest.mark.vllm
MORE = {
    "gpt_neox": {},  # its output layer is renamed
    "bloom": {"tie_word_embeddings": True},  # whose loader refuses the name of one that is tied
    "deepseek_v2": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1}
    | {"topk_group": 1, "moe_intermediate_size": 64, "num_key_value_heads": 4, "q_lora_rank": 64},  # experts one by one
    "hrm_text": {"num_key_value_heads": 4},  # several of its tensors are one in a checkpoint
}


@pytest.fixture
def served(build, tmp_path, monkeypatch):  # noqa: F811
    """Returns a function that gives a target, its model and loader, and a trainer with other weights."""
    from vllm.multimodal.registry import MultiModalRegistry

    from crosscard.integrations.vllm.loaders import loader_for

    # No image is processed here, and that would take torchvision.
    monkeypatch.setitem(sys.modules, "transformers.models.pixtral.image_processing_pixtral", mock.Mock())
    monkeypatch.setattr(MultiModalRegistry, "create_processor", mock.MagicMock())
    for name, settings in MORE.items():
        monkeypatch.setitem(ARCHITECTURES, name, Architecture("", settings))

    def served(name):
        path = architectures.save(name, tmp_path / "model")
        model, config = build(path)
        target = VLLMTarget(model, CPU, loader := loader_for(model, config, CPU))
        target.configure(config)
        trainer = architectures.load(path).requires_grad_(False)
        for parameter in trainer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
        return target, model, loader, trainer

    return served


def compared(target, model, loader, weights):
    found = fit(model, manifest_of(weights), target.parts, loader.as_created, True, whole=False)
    return compare(weights.items(), [*read_back(model, found), *gaps(found)])


@pytest.mark.parametrize("name", ["granitemoehybrid", "llava", *MORE])
def test_a_trainers_names_and_a_checkpoints_give_what_a_fresh_load_gives(name, served, build, tmp_path):  # noqa: F811
    target, model, loader, trainer = served(name)
    trainer.save_pretrained(tmp_path / "trained")
    expected, saved = build(str(tmp_path / "trained"))[0], checkpoint(tmp_path / "trained")
    first = checkpoint(tmp_path / "model")
    for weights in trainer.state_dict(), first, saved:
        target.accept(manifest_of(weights))
        write(target, {key: each for key, each in weights.items() if key not in target.spare})
        found = compared(target, model, loader, weights)
        assert found.equal and not found.different and not found.absent
        if weights is not first:
            assert_same(model, expected)
    for key, indices in expected.named_buffers():
        assert indices.is_floating_point() or torch.equal(model.get_buffer(key), indices), key


@pytest.mark.parametrize("name", ["granitemoehybrid", "deepseek_v2"])
def test_some_layers_alone_fit_and_renamed_tensors_are_still_routed(name, served):
    target, model, loader, trainer = served(name)
    weights = {key: each for key, each in trainer.state_dict().items() if key.startswith("model.layers.1.")}
    found = fit(model, manifest_of(weights), target.parts, loader.as_created, True, whole=False)
    assert {copy.name for copy in found.trace.copies} == weights.keys() and not found.trace.transformed


def test_a_refusal_names_the_tensor_at_fault_and_not_one_that_is_renamed(served):
    target, _, _, trainer = served("granitemoehybrid")
    with pytest.raises(MismatchError, match=r"'model\.norm\.weight' of shape \(5,\)"):
        target.accept(manifest_of(trainer.state_dict() | {"model.norm.weight": torch.ones(5)}))
    router = "model.layers.0.block_sparse_moe.router"
    assert f"{router}.layer.weight" in [naming(f"{router}.weight") for naming in target.parts.namings()]


def test_only_what_the_server_cuts_from_a_tower_is_spared(served):
    target, model, loader, trainer = served("llava")
    weights = trainer.state_dict()
    target.accept(manifest_of(weights))
    cut = {name for name in weights if "tower" in name and (".layers.1." in name or "post_layernorm" in name)}
    assert cut and set(target.spare) == cut
    assert set(compared(target, model, loader, {name: weights[name] for name in cut}).unused) == cut
    ignored = next(name for name in weights if name.endswith("patch_embedding.weight")).replace("weight", "bias")
    assert compared(target, model, loader, weights | {ignored: torch.ones(128)}).absent == [ignored]


def test_a_tensor_that_transformers_would_not_load_either_is_unused(served):
    target, model, loader, trainer = served("qwen2")
    old = "model.layers.0.self_attn.rotary_emb.inv_freq"
    assert compared(target, model, loader, trainer.state_dict() | {old: torch.ones(32)}).unused == [old]
