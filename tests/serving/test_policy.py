"""What the trainer's client compares and checks, and the names that it sends."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from crosscard import MismatchError, UsageError
from crosscard.model.fit import Parts
from crosscard.sync.weights import manifest_of
from crosscard.trainer import check, guard
from tests.serving.toy import Multimodal, Toy, step


def off_policy():
    """Computes something that its parameters do not show."""
    model = Toy()
    model.mix.register_forward_hook(lambda module, inputs, output: output * 1.2)
    return model


def assert_untouched(server):
    assert "pause" not in server.calls
    assert not server.target.torn


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes_the_check_and_another_function_does_not(dtype, serve):
    _, sync = serve(Toy().to(dtype), check="raise")
    model = Toy()
    assert sync.check(model) > 0.3
    sync.send(model)
    assert sync.check(model) < 0.01
    sync.close()
    for _ in range(2):  # a retry does not slip through
        with pytest.raises(MismatchError, match="does not run the trainer's policy"):
            sync.send(off_policy())


def test_by_default_a_wrong_policy_stops_the_run_and_the_server_until_a_sync_is_right(serve):
    server, sync = serve(Toy())
    with pytest.raises(MismatchError, match=r"does not run the trainer's policy.*stays paused") as failure:
        sync.send(off_policy())
    assert failure.value.weights_touched
    assert server.paused and not server.agent.may_resume(awake=True)
    sync.send(Toy())
    assert not server.paused


def test_a_server_that_scores_right_and_decodes_wrong_fails(serve):
    server, sync = serve(Toy())
    server.decoding_error = 0.1
    with pytest.raises(MismatchError, match="Only its decoding is off"):
        sync.send(Toy())


def test_asked_to_the_check_only_warns_and_outside_the_pause(serve, caplog):
    server, sync = serve(Toy(), check="warn")
    sync.send(off_policy())
    assert "does not run the trainer's policy" in caplog.text
    assert server.calls.index("resume") < server.calls.index("score")
    assert not server.paused


@pytest.mark.parametrize(("step_seconds", "checks"), [(0.001, 2), (1.0, 11), (10.0, 100)])
def test_the_check_takes_its_share_of_the_time(step_seconds, checks, serve, monkeypatch):
    server, sync = serve(Toy())
    clock = SimpleNamespace(now=1e6)
    for module in check, guard:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    server.before["score"] = lambda: setattr(clock, "now", clock.now + 0.09)
    model = Toy()
    for _ in range(100):
        sync.send(model)
        clock.now += step_seconds
    assert server.calls.count("score") == pytest.approx(checks, abs=checks // 10)


def test_a_server_that_is_lost_during_the_check_is_no_wrong_one(serve, caplog):
    server, sync = serve(Toy())
    server.before["score"] = server.refuse
    sync.send(Toy())
    assert "could not be compared" in caplog.text
    assert not server.paused


@pytest.mark.parametrize("obstacle", [None, "it is quantised"])
def test_a_reload_that_drops_a_tensor_is_refused_though_the_values_are_the_servers_own(obstacle, serve):
    server, sync = serve(Toy(), check=None)
    server.obstacle, weights = obstacle, copy.deepcopy(server.model.state_dict())
    server.reload = lambda tensors: server.model.load_weights(each for each in tensors if each[0] != "mix.bias")
    for touched in True, False:
        with pytest.raises(MismatchError, match=r"reload does not write 'mix\.bias', ") as failure:
            sync.send(weights)
        assert failure.value.weights_touched == touched
    assert server.paused


def test_nothing_is_scored_without_a_check_or_a_module_or_while_paused(serve):
    server, sync = serve(Toy(), check=None)
    sync.send(off_policy())
    sync.close()
    other, sync = serve(Toy(), check="raise")
    sync.send(off_policy().state_dict())
    other.engine.is_paused = lambda: True
    sync.close()
    sync.send(off_policy())
    with pytest.raises(UsageError, match="paused"):
        sync.check(Toy())
    assert "score" not in server.calls + other.calls


def test_a_model_that_cannot_score_still_syncs(serve, caplog):
    model = Toy()
    model.forward = lambda pixels: pixels
    server, sync = serve(Toy())
    with sync, pytest.raises(UsageError, match=r"could not run Toy.*check=None"):
        sync.send(model)
    assert not server.paused
    server, sync = serve(Toy(), check="warn")
    sync.send(model)
    assert "could not run Toy" in caplog.text
    assert torch.equal(server.model.mix.weight, model.mix.weight)


def test_the_check_leaves_the_trainer_as_it_was(serve):
    _, sync = serve(Toy(), check="raise")
    model = Toy()
    model.norm.eval()
    model(torch.tensor([[1]])).sum().backward()
    model.mix.register_forward_hook(lambda *_: torch.rand(1).item() and None)

    def state():
        modules = [(each.training, len(each._forward_hooks)) for each in model.modules()]
        return modules, torch.get_rng_state().tolist(), [each.grad.tolist() for each in model.parameters()]

    before = state()
    sync.send(model)
    sync.check(model)
    assert state() == before


@pytest.mark.parametrize("setting", [{"rope_theta": 5e5}, {"rope_scaling": {"type": "linear", "factor": 2}}])
def test_another_config_is_refused_by_name_before_any_write(setting, serve):
    server, sync = serve(Toy())
    with pytest.raises(MismatchError, match=r"rope_t\w+ is .* in the trainer and .* in the server"):
        sync.send(Toy(**setting))
    assert_untouched(server)
    serve(Toy(), check=None)[1].send(Toy(**setting))


def test_an_untied_trainer_is_refused_even_while_its_values_agree(serve):
    server, sync = serve(Toy(tied=True))
    model = Toy()
    model.lm_head.weight.data.copy_(model.embed.weight)
    with pytest.raises(MismatchError, match="'embed' and 'lm_head' apart"):
        sync.send(model)
    assert_untouched(server)


@pytest.mark.parametrize("layer", ["embed", "lm_head"])
def test_an_adapter_on_one_of_two_tied_layers_is_refused(layer, serve):
    server, sync = serve(Toy(tied=True), exclude="*.lora")
    model = Toy(tied=True)
    getattr(model, layer).lora = nn.Parameter(torch.zeros(2))
    with pytest.raises(MismatchError, match="ensure_weight_tying"):
        sync.send(model)
    assert_untouched(server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("obstacle", [None, "it is quantised"])
def test_tensors_that_the_server_ties_may_be_copies_until_they_differ(stream, obstacle, serve):
    server, sync = serve(Toy(tied=True))
    server.obstacle = obstacle
    model = Toy(tied=True)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sync.send(iter(weights.items()) if stream else weights, manifest_of(weights))
    assert server.runs(model)
    weights["lm_head.weight"] += 1
    items = iter(weights.items())
    with pytest.raises(MismatchError, match=r"'embed\.weight' and 'lm_head\.weight' differ"):
        sync.send(items if stream else weights, manifest_of(weights))
    assert not list(items) if stream else server.runs(model)


class Compiled(nn.Module):
    """What `torch.compile` returns, without its import's seconds."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module

    def forward(self, *args, **kwargs):
        return self._orig_mod(*args, **kwargs)


def test_wrappers_are_taken_off_the_model_and_its_layers(serve):
    server, sync = serve(Toy(), check="raise")
    model = Toy()
    model.mix = Compiled(model.mix)
    sync.send(Compiled(nn.DataParallel(Compiled(model))))
    assert server.runs(model.cpu())


@pytest.mark.parametrize("form", ["module", "mapping", "stream"])
def test_a_value_head_is_excluded_and_the_rest_renamed(form, serve):
    server, sync = serve(Toy(tied=True), exclude=["v_head.*"], rename=lambda name: name.removeprefix("policy."))
    model = nn.ModuleDict({"v_head": nn.Linear(16, 1), "policy": Toy(tied=True)})
    for mode in ("dense", "delta"):
        step(model)
        weights = {"module": model, "mapping": model.state_dict(), "stream": iter(model.state_dict().items())}[form]
        assert sync.send(weights, manifest_of(model)).mode == mode
        assert server.runs(model.policy)
    assert sync.check(model) < 1e-5


@pytest.mark.parametrize("options", [{"exclude": 3}, {"exclude": [None]}, {"rename": {}}, {"check": True}])
def test_bad_options_are_refused(options, serve):
    with pytest.raises(UsageError, match=next(iter(options))):
        serve(Toy(), **options)


@pytest.mark.parametrize("rename", [lambda name: None, lambda name: "same"])
def test_a_bad_rename_is_refused_and_the_stream_run_to_its_end(rename, serve):
    weights = Toy().state_dict()
    items = iter(weights.items())
    with pytest.raises((UsageError, MismatchError), match=r"rename|twice"):
        serve(Toy(), rename=rename)[1].send(items, manifest_of(weights))
    assert not list(items)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed.weight": torch.ones(70, 16)}, r"\(70, 16\) into its 'embed.weight' of shape \(64, 16\)\. .*vocabular"),
        ({"mix.weight": torch.ones(128, 1, dtype=torch.uint8)}, r"of shape \(16, 16\)\. .*dequantise"),
        ({"v_head.summary.weight": torch.ones(1, 16)}, r"exclude=\['v_head\.\*'\]"),
    ],
)
def test_a_refusal_says_what_to_do(changes, message, serve):
    with pytest.raises(MismatchError, match=message):
        serve(Toy())[1].send(Toy().state_dict() | changes)


@pytest.fixture
def multimodal(serve):
    def multimodal(tower=True, **options):
        server, sync = serve(Multimodal(tower), check="raise", **options)
        server.target.parts = Parts("language_model.", towers=("visual",))
        return server, sync

    return multimodal


@pytest.mark.parametrize("obstacle", [None, "it is quantised"])
def test_a_text_only_trainer_leaves_the_tower_as_it_is(obstacle, multimodal):
    server, sync = multimodal()
    server.obstacle, tower, model = obstacle, copy.deepcopy(server.model.visual), Toy()
    sync.send(model)
    step(model)
    assert sync.send(model).mode == ("dense" if obstacle else "delta")
    assert server.runs(model)
    assert torch.equal(server.model.visual.weight, tower.weight)


def test_a_tower_is_fed_whole_or_not_at_all(multimodal):
    server, sync = multimodal()
    weights = Multimodal().state_dict()
    sync.send(weights)
    assert torch.equal(server.model.visual.bias, weights.pop("visual.bias"))
    with pytest.raises(MismatchError, match=r"feeds the server's 'visual\.bias'"):
        sync.send(weights)


def test_a_tower_that_the_server_does_not_run_is_not_sent(multimodal):
    server, sync = multimodal(tower=False)
    model = Multimodal()
    assert sync.send(model).dense_bytes == sum(each.nbytes for each in model.language_model.state_dict().values())
    assert server.runs(model)


@pytest.mark.parametrize("form", ["mapping", "stream", "left out"])
def test_preserved_parameters_are_neither_sent_nor_overwritten(form, serve):
    server, sync = serve(Toy())
    server.target.parts = Parts(preserved=("emb*",))
    kept, weights = server.model.embed.weight.clone(), Toy().state_dict()
    size = sum(each.nbytes for each in weights.values()) - kept.nbytes
    if form == "left out":
        del weights["embed.weight"]
    for mode in ("dense", "delta"):
        weights["mix.bias"] += 1
        report = sync.send(iter(weights.items()) if form == "stream" else weights, manifest_of(weights))
        assert (report.mode, report.dense_bytes) == (mode, size)
        assert torch.equal(server.model.embed.weight, kept)
        assert torch.equal(server.model.mix.bias, weights["mix.bias"])


def test_a_buffer_may_be_infinite_and_a_parameter_may_not(serve):
    model = Toy()
    server, sync = serve(Toy(), check=None)
    for value in (float("inf"), float("-inf")):  # dense, and then as a change
        model.shift[0] = value
        sync.send(model)
        assert server.model.shift[0] == value
    model.mix.bias.data[0] = float("inf")
    with pytest.raises(UsageError, match=r"^'mix\.bias' holds a NaN"):
        sync.send(model)
