"""Servers that cannot take whole weights: quantised checkpoints, and a stand-in for Intel's sym_int4."""

from types import SimpleNamespace

import pytest
import torch

from crosscard import MismatchError, UsageError
from crosscard.checkpoint.verify import compare
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.model.fit import fit
from crosscard.model.readback import gaps, read_back
from crosscard.sync.weights import manifest_of
from tests.vllm import architectures, quantised
from tests.vllm.test_routes import CPU, build, checkpoint, tiny  # noqa: F401

pytestmark = pytest.mark.vllm
ADAPTER = "--enable-lora, and pass lora='adapter'"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return architectures.save("qwen2", tmp_path_factory.mktemp("plain"))


@pytest.fixture
def serve(build):  # noqa: F811
    pytest.importorskip("vllm.model_executor.model_loader.reload")
    from crosscard.integrations.vllm.loaders import loader_for

    def serve(path):
        model, config = build(path)
        target = VLLMTarget(model, CPU, loader := loader_for(model, config, CPU))
        target.configure(config)

        def compared(weights):
            found = fit(model, manifest_of(weights), target.parts, loader.as_created, True, whole=False)
            assert not found.unfed
            return compare(weights.items(), [*read_back(model, found), *gaps(found)])

        return target, model, compared

    return serve


@pytest.fixture(params=quantised.SCHEMES)
def packed(request, plain, tmp_path, monkeypatch):
    from vllm.model_executor.layers.quantization import fp8

    kernel = SimpleNamespace(process_weights_after_loading=lambda layer: None)
    monkeypatch.setattr(fp8, "init_fp8_linear_kernel", lambda **_: kernel)
    return quantised.save(plain, tmp_path, request.param)


def test_a_quantised_checkpoint_refuses_whole_weights_and_is_not_unlike_itself(packed, plain, serve):
    target, _, compared = serve(packed)
    with pytest.raises(MismatchError, match=f"checkpoint is quantised.*_proj.weight.*{ADAPTER}"):
        target.accept(manifest_of(checkpoint(plain)))
    own = compared(checkpoint(packed))
    assert not own.different and not own.absent
    assert own.unused == [name for name in checkpoint(packed) if name.endswith("g_idx")]
    changed = dict.fromkeys(["model.norm.weight", "model.layers.0.self_attn.k_proj.bias"])
    changed = {name: checkpoint(plain)[name] + 1 for name in changed}
    source = compared(checkpoint(plain) | changed)
    assert set(source.different) == changed.keys()
    assert source.unreadable == [name for name in checkpoint(plain) if name.endswith("_proj.weight")]


@pytest.mark.parametrize("scheme", ["gptq", "awq", "compressed-tensors"])
def test_the_stand_in_kernel_multiplies_by_the_rounded_weights(scheme, plain, serve, tmp_path, monkeypatch):
    quantised.stand_in(monkeypatch.setattr)
    layer = serve(quantised.save(plain, tmp_path, scheme))[1].model.layers[0].mlp.down_proj
    weight = quantised.rounded(checkpoint(plain)["model.layers.0.mlp.down_proj.weight"])
    read = layer.quant_method.apply(layer, torch.eye(512, dtype=torch.bfloat16), None)
    torch.testing.assert_close(read.t(), weight.bfloat16())


def as_sym_int4(monkeypatch, method, streaming):
    """Intel's scheme as its loaders show it. By default each weight has one that works for a single load."""
    create = method.create_weights

    def create_weights(self, layer, *args, **kwargs):
        create(self, layer, *args, **kwargs)
        self.quant_config = SimpleNamespace(get_name=lambda: "sym_int4")
        for weight in layer._parameters.values() if streaming else ():
            weight.weight_loader = once(layer, weight.weight_loader)
            if weight.ndim == 2:
                weight._streaming_patched = True

    def once(layer, load):
        def load_once(*args, **kwargs):
            assert not hasattr(layer, "spent")
            return load(*args, **kwargs)

        return load_once

    monkeypatch.setattr(method, "create_weights", create_weights)


def spend(model):
    for layer in model.modules():
        layer.spent = True


@pytest.mark.parametrize("streaming", [True, False])
def test_sym_int4_takes_whole_weights_only_without_its_streaming_loaders(streaming, plain, serve, monkeypatch):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    as_sym_int4(monkeypatch, UnquantizedLinearMethod, streaming)
    target, model, compared = serve(plain)
    spend(model)
    weights = checkpoint(plain)
    assert compared(weights).equal == list(weights)
    if streaming:
        with pytest.raises(UsageError, match=f"{ADAPTER}.*VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT=1"):
            target.accept(manifest_of(weights))
    else:
        assert target.accept(manifest_of(weights)).keys() == weights.keys()


@pytest.mark.parametrize("streaming", [True, False])
def test_sym_int4_takes_no_experts(streaming, tiny, serve, monkeypatch):  # noqa: F811
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    as_sym_int4(monkeypatch, UnquantizedFusedMoEMethod, streaming)
    target, model, compared = serve(tiny["moe"])
    spend(model)
    assert not compared(checkpoint(tiny["moe"])).absent
    with pytest.raises(UsageError, match=rf"cannot reload experts such as 'model\.layers\.0\.mlp\.experts.*{ADAPTER}"):
        target.accept(manifest_of(checkpoint(tiny["moe"])))
