"""Syncs that carry every byte, and could still leave a real server on another policy."""

import copy
import time

import pytest
import torch

from crosscard import CrosscardError, MismatchError, VLLMSync
from crosscard.sync.weights import manifest_of
from tests.vllm import architectures, models, serving, test_trl
from tests.vllm.test_routes import assert_same, build, target_of, trained, write  # noqa: F401

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
PRESERVED = "model.layers.1.input_layernorm.weight"
CLOSE = 0.005


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    flags = ["--dtype", "float16", "--skip-tokenizer-init", "--worker-extension-cls", "tests.vllm.tamper.Tamper"]
    flags += ["--sleep-preserve-parameter-names", PRESERVED]
    with serving.Served(
        architectures.save("llama", folder / "model"), folder, *flags, address=folder / "sync", **serving.ONE_PROCESS
    ) as server:
        yield server


def trainer(server, **settings):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(server.model, dtype=torch.float32, **settings)
    model.get_parameter(PRESERVED).requires_grad_(False)
    next(models.training_steps(model, 1e-2))
    return model


def connect(server, check="raise", **options):
    return VLLMSync(server.url, address=server.address, delta=True, check=check, **options)


def assert_refused(server, model, message):
    before = server.logprobs(test_trl.TOKENS)
    with connect(server, check="warn") as sync, pytest.raises(CrosscardError, match=message) as refusal:
        sync.send(model)
    assert not refusal.value.weights_touched
    assert torch.equal(server.logprobs(test_trl.TOKENS), before)


def test_another_rope_is_refused_and_if_let_through_shows_in_the_gap(server):
    model = trainer(server, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    assert_refused(server, model, r"rope_theta is 100\.0 in the trainer and 10000\.0 in the server")
    with connect(server, check=None) as sync:
        assert sync.send(model).verified == "weights"
        assert sync.check(model) > 10 * CLOSE


def test_the_check_catches_what_no_config_shows(server):
    model = trainer(server)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 0.9)
    with connect(server) as sync, pytest.raises(MismatchError, match="does not run the trainer's policy"):
        sync.send(model)
    assert server.paused
    with connect(server) as sync:
        sync.send(trainer(server))
    assert not server.paused


def test_an_untied_head_a_larger_vocabulary_and_an_overflow_are_refused_by_name(server):
    model = trainer(server)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.clone())
    assert_refused(server, model, "'model.embed_tokens' and 'lm_head' apart")
    model = trainer(server)
    model.resize_token_embeddings(1003, mean_resizing=False)
    assert_refused(server, model, r"\(1003, 256\) into its .* a vocabulary of 1000.*resize_token_embeddings")
    model = trainer(server)
    model.model.norm.weight.data[3] = 1e5
    assert_refused(server, model, "'model.norm.weight' holds a NaN or an infinity")


def test_a_value_head_and_a_preserved_parameter_stay_behind(server):
    policy = trainer(server)
    model = copy.deepcopy(policy)
    model.v_head = torch.nn.Linear(256, 1)
    assert_refused(server, model, r"exclude=\['v_head\.\*'\]")
    model = torch.nn.ModuleDict({"policy": policy, "v_head": model.v_head})
    with connect(server, exclude=["v_head.*"], rename=lambda name: name.removeprefix("policy.")) as sync:
        assert sync.send(model).dense_bytes == 2 * sum(
            each.numel() for each in policy.parameters() if each.requires_grad
        )
        assert sync.check(model) < CLOSE


def test_a_copied_weight_is_renewed_and_a_replaced_one_followed(server):
    server.rpc("copy_on_first_use")
    model = trainer(server)
    with connect(server, checksum=False) as sync:
        sync.send(model)
        server.rpc("replace", "model.layers.0.mlp.down_proj.weight")
        before = copy.deepcopy(model)
        model.model.norm.weight.data[::2] *= 2
        model.model.layers[0].mlp.down_proj.weight.data[:16] *= 4
        assert sync.send(model).mode == "delta"
        assert sync.check(model) < CLOSE < sync.check(before) / 10


def test_a_weight_that_is_moved_while_a_delta_is_staged_is_followed_and_one_that_is_changed_voids_it(server):
    model, name = trainer(server), "model.layers.0.mlp.down_proj.weight"
    weights = model.state_dict()

    def stream(call):
        yield from weights.items()
        time.sleep(0.5)  # in which the idle engine looks at its model, ahead of the pause
        server.rpc(call, name)

    with connect(server, checksum=False) as sync:
        sync.send(model)
        weights[name][:16] *= 4
        assert sync.send(stream("replace"), manifest_of(weights)).mode == "delta"
        assert sync.check(model) < CLOSE
        with pytest.raises(CrosscardError, match="Another caller has changed"):
            sync.send(stream("overwrite"), manifest_of(weights))
        assert sync.send(model).mode == "dense"
        assert sync.check(model) < CLOSE


@pytest.mark.parametrize("name", ["gemma2", "mixtral", "lfm2"])
@pytest.mark.parametrize("target_of", ["loader_for"], indirect=True)
def test_an_architecture_takes_the_names_that_transformers_gives_it(name, build, target_of, tmp_path):  # noqa: F811
    path = architectures.save(name, tmp_path / "model")
    target, served = target_of(path)
    weights, saved = trained(path, tmp_path / "trained")
    write(target, weights)
    assert_same(served, build(saved)[0])


@pytest.mark.gpu
def test_grpo_with_top_k_gets_sampling_masks_with_no_vllm_beside_it(tmp_path):
    path = models.save_tiny("tied", tmp_path / "model", tokenizer=True)
    flags = [*serving.BACKEND, "--dtype", "float32", "--enforce-eager", "--logprobs-mode", "processed_logprobs"]
    flags += ["--return-sampling-mask", "--enable-scale-out"]
    with serving.Served(path, tmp_path, *flags, address=tmp_path / "sync", on_card=True) as server:
        test_trl.launch(server, tmp_path, "filtered", "--without-vllm")
    steps = test_trl.logged_steps(tmp_path)
    assert all(step["sampling/sampling_logp_difference/mean"] < CLOSE for step in steps)
    assert all(0.9 < step["sampling/importance_sampling_ratio/mean"] < 1.1 for step in steps)
