"""What a real vLLM says of its settings and widths, and which checkpoints `push` refuses for theirs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from crosscard import MismatchError, VLLMSync
from crosscard.integrations.vllm.served import describe_base
from crosscard.policy import settings
from crosscard.policy.served import noise_of
from tests.commands import crosscard
from tests.lora.adapters import adapted
from tests.vllm import models
from tests.vllm.serving import BACKEND, Served

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
DEFAULTS = {"do_sample": True, "temperature": 0.7, "top_k": 20, "eos_token_id": [0]}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = Path(models.save_tiny("tied", tmp_path_factory.mktemp("base"), tokenizer=True))
    edit(folder / "generation_config.json", **DEFAULTS)
    return folder


@pytest.fixture(scope="module")
def server(base, tmp_path_factory):
    """Its flags overrule a default, and the tokenizer's template."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "template").write_text("{% if tools %}Tools.{% endif %}" + (base / "chat_template.jinja").read_text())
    flags = ("--override-generation-config", '{"top_p": 0.5}', "--chat-template", str(folder / "template"))
    with Served(str(base), folder, *BACKEND, *flags, "--dtype", "float32", address=folder / "sync") as server:
        yield server


@pytest.fixture
def push(server, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", server.address)
    return lambda *words: crosscard("push", *words, "--server", server.url)


def tokenizer_with(change):
    def save(folder):
        from transformers import AutoTokenizer

        change(words := AutoTokenizer.from_pretrained(folder))
        words.save_pretrained(folder)

    return save


def swap_two_tokens(folder):
    values = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = values["model"]["vocab"]
    vocabulary["Ġriver"], vocabulary["Ġmountain"] = vocabulary["Ġmountain"], vocabulary["Ġriver"]
    edit(folder / "tokenizer.json", **values)


def another_system_prompt(words):
    words.chat_template = words.chat_template.replace("helpful", "terse")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: edit(folder / "config.json", logit_scale=2), "logit_scale is 2 in the checkpoint and unset"),
        (lambda folder: edit(folder / "generation_config.json", temperature=1), "temperature is 1 in the checkpoint"),
        (lambda folder: edit(folder / "generation_config.json", max_new_tokens=9), "max_new_tokens is 9"),
        (lambda folder: edit(folder / "generation_config.json", eos_token_id=[0, 7]), "are [0, 2, 7] in the"),
        (lambda folder: edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>"), "and [0, 2] in the server"),
        (swap_two_tokens, "the tokenizer gives"),
        (tokenizer_with(lambda words: words.add_tokens(["<answer>"])), "<answer>"),
        (tokenizer_with(another_system_prompt), "for a question, the chat template gives"),
    ],
)
def test_push_refuses_a_checkpoint_that_would_generate_otherwise(change, message, base, push, tmp_path):
    change(shutil.copytree(base, tmp_path, dirs_exist_ok=True))
    ended = push(tmp_path)
    assert ended.status == 2 and message in ended.err and "Nothing was written." in ended.err, ended.err
    assert push(tmp_path, "--ignore-config").status == 0


def test_push_takes_what_a_trainer_saved_again(base, push, tmp_path):
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    words = AutoTokenizer.from_pretrained(base, padding_side="left", pad_token="<|endoftext|>")
    words.chat_template = "{# as before #}" + words.chat_template
    options = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], gradient_checkpointing=True)
    rows = [{"input_ids": [5, 6], "labels": [5, 6]}]
    Trainer(models.load(base), options, train_dataset=rows, processing_class=words).train()
    ended = push(tmp_path / "checkpoint-1")
    assert ended.status == 0, ended.err


def test_an_adapters_own_template_is_compared(base, push, tmp_path):
    adapted(str(base), target_modules=["v_proj"]).save_pretrained(tmp_path)
    ended = push(tmp_path)
    assert ended.status == 0, ended.err
    for file in [*base.glob("tokenizer*"), *base.glob("chat_template*")]:
        shutil.copy(file, tmp_path)
    tokenizer_with(another_system_prompt)(tmp_path)
    assert "the chat template gives" in push(tmp_path).err
    assert push(tmp_path, "--ignore-config").status == 0


def test_a_live_trainer_is_refused_for_a_setting_on_its_side_alone(base, server):
    model = models.load(base)
    with VLLMSync(server.url, address=server.address) as sync:
        model.config.sliding_window = 128
        with pytest.raises(MismatchError, match="sliding_window is 128 in the trainer and unset in the server"):
            sync.send(model)
        del model.config.sliding_window
        sync.send(model)


def described(folder, layers=(), caches=(), quantization=None, **flags):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(model=str(folder), dtype="bfloat16", enforce_eager=True, **flags).create_engine_config()
    config.model_config.quantization = quantization
    cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec=each) for each in caches])
    runner = SimpleNamespace(kv_cache_config=cache)
    return describe_base(
        SimpleNamespace(vllm_config=config, model_runner=runner, get_model=lambda: nn.ModuleList(layers))
    )


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ({"generation_config": "vllm"}, None),
        ({"hf_overrides": {"max_position_embeddings": 4096}, "override_generation_config": {"temperature": 2}}, None),
        ({"hf_overrides": {"logit_scale": 2.0}}, "logit_scale"),
        ({"hf_overrides": lambda config: config.update({"logit_scale": 2.0}) or config}, "logit_scale"),
        ({"hf_overrides": {"sliding_window": 16}}, "sliding_window"),
        ({"hf_overrides": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}}, "rope_type"),
        ({"override_generation_config": {"presence_penalty": 1.5}}, "presence_penalty"),
        ({"logits_processors": ["mine:Ban"]}, "mine:Ban"),
    ],
)
def test_a_servers_flags_count_where_they_act(flags, word, base):
    found = settings.differences(settings.of_model(models.load(base)), described(base, **flags).settings)
    assert word in " ".join(found) if word else not found


def test_a_window_that_vllm_turns_off_counts_only_if_a_request_can_pass_it(base, tmp_path, monkeypatch):
    edit(shutil.copytree(base, tmp_path, dirs_exist_ok=True) / "config.json", sliding_window=64)
    own = settings.of_model(models.load(tmp_path))
    assert not settings.differences(own, described(tmp_path, disable_sliding_window=True).settings)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    longer = described(tmp_path, disable_sliding_window=True, max_model_len=128)
    assert settings.differences(own, longer.settings) == ["sliding_window is 64 in the trainer and unset in the server"]


def layer(sizes, **tensors):
    made = nn.Module()
    vars(made).update(sizes, quant_method=object())
    for name, (dtype, *shape) in tensors.items():
        made.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False))
    return made


LINEAR = {"input_size_per_partition": 576, "output_partition_sizes": [64, 64]}
EXPERTS = {"local_num_experts": 4, "hidden_size": 64, "intermediate_size_per_partition": 32}


@pytest.mark.parametrize(
    ("method", "quantised", "bits"),
    [
        ("compressed-tensors", layer(LINEAR, weight=(torch.int8, 128, 576)), 8),
        ("fp8_e4m3", layer(LINEAR, weight=(torch.float8_e4m3fn, 576, 128)), 8),
        ("w2a8", layer(LINEAR, qweight=(torch.int32, 36, 128), g_idx=(torch.int32, 576)), 2),
        # Intel's pads its inputs, and holds its codes under two names.
        ("sym_int4", layer(LINEAR, qweight=(torch.int32, 80, 128), weight_esimd=(torch.uint8, 128, 320)), 4),
        ("moe_wna16", layer(EXPERTS, w13_qweight=(torch.uint8, 4, 64, 64), w2_qweight=(torch.uint8, 4, 64, 32)), 8),
        ("out of sight", layer(LINEAR, qzeros=(torch.int8, 1), scales=(torch.half, 5, 128)), 4),
    ],
)
def test_a_schemes_width_is_what_its_layers_hold(method, quantised, bits, base):
    layers = [layer(LINEAR, weight=(torch.bfloat16, 128, 576)), quantised]
    assert described(base, layers, quantization=method).noise == noise_of(bits)


def test_a_caches_width_is_what_its_pages_hold(base):
    from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec

    def noise(kind, dtype, **more):
        return described(base, caches=[kind(block_size=16, num_kv_heads=1, head_size=64, dtype=dtype, **more)]).noise

    assert noise(FullAttentionSpec, torch.bfloat16) == 2**-8
    assert noise(FullAttentionSpec, torch.uint8) == noise(MLAAttentionSpec, torch.uint8) == noise_of(8)
    assert noise(FullAttentionSpec, torch.uint8, state_content_bytes=52) == noise_of(3)
