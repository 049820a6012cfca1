"""Falling back by layer, on vLLM's own models and reload, through a real sender and receiver. No server runs here."""

import contextlib
import shutil

import pytest
import torch

from crosscard import MismatchError
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.model.holdings import holdings
from crosscard.model.places import live_tensors
from tests.sync.pairs import Pair, raw
from tests.vllm import architectures, fp8
from tests.vllm.test_routes import CPU, build, checkpoint, tiny  # noqa: F401

pytestmark = pytest.mark.vllm
O_PROJ = "model.layers.1.self_attn.o_proj"


class Job:
    """A checkpoint's tensors, and a worker's model that follows them."""

    def __init__(self, path, build, folder, stack, prepare=None, **options):  # noqa: F811
        from crosscard.integrations.vllm.loaders import loader_for

        self._path, self._build, self._folder, self._options = path, build, folder, options
        self.weights = {name: tensor.bfloat16() for name, tensor in checkpoint(path).items()}
        self.model, config = build(path, **options)
        self.prepared = prepare and prepare(self.model, config)
        self._addresses = {name: each.data_ptr() for name, each in live_tensors(self.model).items()}
        self.target = VLLMTarget(self.model, CPU, loader_for(self.model, config, CPU))
        self._pair = stack.enter_context(Pair(folder / "sync", self.target, delta=True, timeout=120))
        self.sync()

    def sync(self, *parts):
        """Change 1% of each tensor whose name has one of `parts`."""
        for name, tensor in self.weights.items():
            if any(part in name for part in parts):
                tensor.view(-1)[::100] += 0.125
        return self._pair.sync(self.weights)

    def assert_as_freshly_loaded(self):
        from safetensors.torch import save_file

        shutil.copy(f"{self._path}/config.json", self._folder)
        save_file(self.weights, self._folder / "model.safetensors")
        live, fresh = live_tensors(self.model), live_tensors(self._build(str(self._folder), **self._options)[0])
        assert [name for name in fresh if not torch.equal(raw(live[name]), raw(fresh[name]))] == []
        assert {name: each.data_ptr() for name, each in live.items()} == self._addresses


@pytest.fixture
def start(build, tmp_path_factory):  # noqa: F811
    with contextlib.ExitStack() as stack:
        yield lambda path, **options: Job(path, build, tmp_path_factory.mktemp("job"), stack, **options)


@pytest.fixture
def processing(monkeypatch):
    """Returns a function that adds a step to vLLM's processing of linear layers, and gives the list of those done."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    process, done = UnquantizedLinearMethod.process_weights_after_loading, []

    def processing(step, suffix=""):
        def processed(self, layer):
            process(self, layer)
            done.append(layer.prefix)
            if layer.prefix.endswith(suffix):
                step(layer)

        monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", processed)
        return done

    return processing


def quantise(layer):
    scale = layer.weight.data.abs().amax(1) / 127
    layer.weight = torch.nn.Parameter((layer.weight.data / scale[:, None]).to(torch.int8), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(scale, requires_grad=False)


def test_one_transformed_tensor_costs_a_normal_delta_and_one_layers_reload(tiny, start, processing):  # noqa: F811
    normal = start(tiny["qwen"]).sync("")
    processed = processing(quantise, O_PROJ)
    job = start(tiny["qwen"])
    processed.clear()
    report = job.sync("")
    assert report.fallback == {f"{O_PROJ}.weight": f"vLLM repacks '{O_PROJ}.weight' after loading it"}
    assert (report.mode, report.reloaded, processed) == ("delta", (f"{O_PROJ}.weight",), [O_PROJ])
    assert report.wire_bytes < 1.1 * normal.wire_bytes < report.dense_bytes / 10
    assert (job.sync("mlp", "norm").reloaded, processed) == ((), [O_PROJ])
    job.assert_as_freshly_loaded()


def as_intel_stores_it(layer):
    layer.weight = torch.nn.Parameter(layer.weight.data.t(), requires_grad=False)


@pytest.mark.parametrize("process", [lambda layer: None, as_intel_stores_it], ids=["vLLM's layout", "Intel's"])
def test_an_fp8_model_takes_deltas_of_its_codes(process, tiny, start, monkeypatch):  # noqa: F811
    fp8.stand_in(monkeypatch.setattr, process)
    job = start(tiny["qwen"], quantization="fp8")
    job.assert_as_freshly_loaded()
    job.sync()
    assert_all_routed(job)
    job.weights["model.layers.1.self_attn.k_proj.weight"][3, 5] = -7.3  # which moves the scale of q and v too
    assert_all_routed(job)


def test_tensors_that_are_fused_in_the_checkpoint_take_codes_too(start, tmp_path, monkeypatch):
    fp8.stand_in(monkeypatch.setattr)
    job = start(architectures.save("phi3", tmp_path), quantization="fp8")
    report = job.sync("")
    assert (report.verified, report.fallback) == ("weights", {})
    job.assert_as_freshly_loaded()


@pytest.mark.parametrize("room", ["1024", "0"], ids=["with a mirror", "with no room for one"])
def test_an_fp8_layer_that_is_repacked_is_reloaded_when_it_changes(room, tiny, start, monkeypatch):  # noqa: F811
    def repack(layer):
        if layer.prefix.endswith("qkv_proj"):
            processed.append(layer.prefix)
            layer.weight = torch.nn.Parameter(layer.weight.data.contiguous(), requires_grad=False)

    processed = []
    fp8.stand_in(monkeypatch.setattr, repack)
    monkeypatch.setenv("CROSSCARD_STAGE_MB", room)
    job = start(tiny["qwen"], quantization="fp8")
    job.sync(), job.sync()  # the first of codes, and the first since the sender knows what is loaded
    processed.clear()
    report = job.sync("0.self_attn.v_proj.weight", "norm", "lm_head")
    whole = sum(job.weights[name].nbytes for name in report.fallback)
    assert (report.mode, report.wire_bytes > whole) == ("delta", room == "0")
    assert report.fallback.keys() == {name for name in job.weights if name.split(".")[-2][:2] in ("q_", "k_", "v_")}
    assert processed == ["model.layers.0.self_attn.qkv_proj"]
    assert len(report.reloaded) == 6  # the weights and biases of q, k and v
    job.assert_as_freshly_loaded()


def assert_all_routed(job):
    report = job.sync("")
    assert (report.mode, report.verified, report.fallback) == ("delta", "weights", {})
    job.assert_as_freshly_loaded()


@pytest.fixture
def xpu_experts(monkeypatch):
    """vLLM's own processing of experts for XPU, less the kernel."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as module

    process = module.UnquantizedFusedMoEMethod.process_weights_after_loading

    def processed(self, layer):
        self.unquantized_backend = module.UnquantizedMoeBackend.XPU
        process(self, layer)

    monkeypatch.setattr(module.UnquantizedFusedMoEMethod, "process_weights_after_loading", processed)
    monkeypatch.setattr(module.UnquantizedFusedMoEMethod, "_setup_kernel", lambda *_, **__: None)


def test_what_xpu_transposes_is_routed(tiny, start, processing, xpu_experts):  # noqa: F811
    processing(lambda layer: setattr(layer.weight, "data", layer.weight.data.t().contiguous().t()))
    job = start(tiny["moe"])
    assert {tuple(each.shape) for name, each in job.model.named_parameters() if "w13" in name} == {(4, 64, 128)}
    assert_all_routed(job)


def test_experts_that_the_cpu_packs_into_tiles_are_routed(tiny, start):  # noqa: F811
    assert_all_routed(start(tiny["moe"]))


def test_mamba_falls_back_for_its_mixers_own_parameters(start, tmp_path):
    job = start(architectures.save("falcon_h1", tmp_path))
    report = job.sync("")
    assert report.mode == "delta", job.target.fallback
    assert report.fallback["model.layers.0.mamba.A_log"].startswith("the loader transforms 'model.layers.0.mamba.")
    assert not [name for name in report.fallback if "proj" in name or ".mamba." not in name]
    job.assert_as_freshly_loaded()


def test_mamba_is_refused_where_packing_leaves_it_reading_its_first_convolution(start, tmp_path, processing):
    def pack(layer):  # as vLLM does on a CPU with AVX-512 BF16, which parts the weight from the mixer's view of it
        layer.weight.data = layer.weight.data.view(-1, 32, 2, 2).transpose(1, 2).reshape(-1, 4)

    processing(pack, "conv1d")
    with pytest.raises(MismatchError, match=r"computes with .*conv_weights"):
        start(architectures.save("falcon_h1", tmp_path))


@pytest.mark.parametrize("copied", [False, True])
def test_latent_attention_follows_the_projection_that_it_absorbs(copied, start, tmp_path, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM
    from vllm.model_executor.layers.attention import mla_attention

    if copied:  # as where the projection has another dtype; otherwise it keeps views
        split = mla_attention.split_kv_b_proj
        monkeypatch.setattr(mla_attention, "split_kv_b_proj", lambda *a, **k: [w.clone() for w in split(*a, **k)])
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512, "q_lora_rank": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **sizes)).save_pretrained(tmp_path)
    job = start(str(tmp_path))
    report = job.sync("layers.1")
    assert (report.mode, report.reloaded) == ("delta", ("model.layers.1.self_attn.kv_b_proj.weight",) * copied)
    assert "model.layers.1.self_attn.mla_attn.mla_attn.W_UV" in live_tensors(job.model)
    job.assert_as_freshly_loaded()


def add_lora(model, config):
    """Wrap the layers as a worker does, and return the adapters' tensors, filled."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    with set_current_vllm_config(config):
        LoRAModelRunnerMixin().load_lora_model(model, config, CPU)
    stacked = {each.path: each.tensor.normal_() for each in holdings(model) if "_stacked" in each.path}
    return {path: (tensor, tensor.clone()) for path, tensor in stacked.items()}


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("kind", ["qwen", "tied", "moe"])
def test_base_weights_reach_layers_that_lora_has_wrapped(kind, quantised, tiny, start, processing):  # noqa: F811
    if quantised:
        processing(quantise, "qkv_proj")
    job = start(tiny[kind], prepare=add_lora, enable_lora=True)
    report = job.sync("")
    assert (report.mode, bool(report.reloaded)) == ("delta", quantised)
    assert job.target.ties_output_layer() == (kind == "tied")
    assert f"{O_PROJ}.base_layer.weight" in dict(job.model.named_parameters())
    held = {each.path: each.tensor for each in holdings(job.model)}
    assert job.prepared
    for path, (tensor, values) in job.prepared.items():
        assert held[path] is tensor
        assert torch.equal(tensor, values)
    job.assert_as_freshly_loaded()


def test_wrapped_experts_are_still_transposed_for_xpu(tiny, start, xpu_experts):  # noqa: F811
    """LoRA swaps in a method that processes nothing, under which vLLM's own reload would leave them as loaded."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    def add_kernels_and_lora(model, config):
        from vllm.config import set_current_vllm_config

        for layer in model.modules():
            if isinstance(method := layer._modules.get("quant_method"), UnquantizedFusedMoEMethod):
                with set_current_vllm_config(config):
                    method._init_moe_kernel(layer)
        return add_lora(model, config)

    assert_all_routed(start(tiny["moe"], prepare=add_kernels_and_lora, enable_lora=True))
