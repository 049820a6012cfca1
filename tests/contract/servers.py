"""What a sync promises, whatever the server. tests/vllm and tests/sglang each run it against a real one.

A subclass gives two fixtures. `connect` makes a client, and can be pickled. `server` serves the tiny "qwen" in
bfloat16, and has:

    model                       its checkpoint
    paused, version, running    as the server itself reports them; `running` counts requests
    generate(tokens, length)    the log-probabilities of a greedy continuation
    ask_to_resume()             as an operator would, whatever the answer
    clear_cache()
    complete(body, headers)     the reply of /v1/completions, or the events of its stream; or else the error's status
    spoil()                     changes its weights by a route of its own
    holds(checkpoint)           whether every weight has the bits that the server's own load of it gives
"""

import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice

import pytest
import torch

from crosscard import MismatchError, UsageError
from tests.contract import trainer
from tests.vllm import models
from tests.waiting import wait_until

PROMPT = list(range(3, 43))


def uniform(weights):
    """Under these, all 500 tokens are equally likely."""
    return weights | {"model.norm.weight": torch.zeros_like(weights["model.norm.weight"])}


def from_uniform(logprobs):
    return [abs(each + math.log(500)) < 1e-3 for each in logprobs]


def scaled(weights):
    return {name: tensor * (1.5 if "proj" in name else 1) for name, tensor in weights.items()}


class ServerContract:
    long_response = 200
    """So many tokens take this server far longer than a sync."""

    @pytest.fixture
    def model(self, server):
        return models.load(server.model)

    def test_ten_deltas_equal_a_fresh_load(self, server, connect, model, tmp_path):
        with connect(delta=True, check="raise") as sync:
            assert sync.send(model).mode == "dense"
            for _ in islice(models.training_steps(model, 3e-6), 10):
                report = sync.send(model)
                assert (report.mode, report.verified, report.repaired, report.staged) == ("delta", "weights", (), True)
                assert 0 < report.changed < 0.5
        model.save_pretrained(tmp_path)
        assert server.holds(tmp_path)
        assert not server.holds(server.model)  # so the weights did move
        assert not server.paused

    def test_the_server_shows_the_version_which_must_grow(self, server, connect, model):
        with connect() as sync:
            sync.send(model.state_dict(), version=7)
            report = sync.send_async(model.state_dict(), version=120).result(60)
            assert (report.version, server.version) == (120, "120")
            assert 0 < report.pause_seconds < report.seconds
            with pytest.raises(UsageError, match="from 121 up"):
                sync.send(model.state_dict(), version=119)

    def test_the_check_tells_the_trainers_policy_from_another(self, connect, model):
        with connect(check="raise") as sync:
            sync.send(model)
            assert sync.check(model) < 0.02
            model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
            assert sync.check(model) > 0.1
        with connect(check="raise") as sync, pytest.raises(MismatchError, match="does not run the trainer's policy"):
            sync.send(model)

    def test_weights_that_do_not_fit_are_refused_by_name_before_any_write(self, server, connect, model):
        weights, name = model.state_dict(), "model.layers.1.mlp.down_proj.weight"
        with connect() as sync:
            sync.send(weights)
            before = server.generate(PROMPT, 2)
            changed = scaled(weights)
            for bad in ({key: each for key, each in changed.items() if key != name}, changed | {name: torch.ones(3)}):
                with pytest.raises(MismatchError, match=r"layers\.1\.mlp\.down_proj") as refusal:
                    sync.send(bad)
                assert not refusal.value.weights_touched
        assert server.generate(PROMPT, 2) == pytest.approx(before, abs=0.02)

    @pytest.mark.parametrize(("pause", "versions"), [("wait", [False]), ("keep", [False, True])])
    def test_a_running_request_ends_first_or_goes_on(self, server, connect, model, pause, versions):
        weights = model.state_dict()
        with connect(pause=pause) as sync, ThreadPoolExecutor(1) as client:
            sync.send(weights)
            response = client.submit(server.generate, PROMPT, self.long_response)
            wait_until(lambda: server.running)
            sync.send(uniform(weights))
            seen = from_uniform(response.result())
        assert (len(seen), sorted(set(seen)), sorted(seen)) == (self.long_response, versions, seen)
        assert all(from_uniform(server.generate(PROMPT, 2)))

    @pytest.mark.parametrize("stream", [False, True])
    def test_each_choice_names_the_version_of_each_token(self, server, connect, model, stream):
        weights = model.state_dict()
        body = {"prompt": [PROMPT, PROMPT[1:]], "n": 2, "ignore_eos": True, "logprobs": 1, "stream": stream}
        body |= {"return_tokens_as_token_ids": True}
        body |= {"return_weight_versions": True, "max_tokens": self.long_response}
        with connect(pause="keep") as sync, ThreadPoolExecutor(1) as client:
            sync.send(weights, version=7)
            assert not server.complete({"prompt": PROMPT, "max_tokens": 1})[0]["choices"][0].get("weight_versions")
            response = client.submit(server.complete, body)
            wait_until(lambda: server.running >= 4)
            sync.send(uniform(weights), version=8)
            parts = [choice for reply in response.result() for choice in reply["choices"]]
        for index in range(4):
            own = [each for each in parts if each["index"] == index]
            tops = [top for each in own for top in (each["logprobs"] or {}).get("top_logprobs", ())]
            seen = from_uniform([max(top.values()) for top in tops])  # a sampled token may have that score by chance
            named = [
                span["version"] == "8" for span in own[-1]["weight_versions"] for _ in range(span["start"], span["end"])
            ]
            assert named == seen and len(seen) == self.long_response
        assert any(len(each.get("weight_versions") or ()) == 2 for each in parts)

    def test_a_request_can_demand_a_version(self, server, connect, model):
        with connect() as sync:
            sync.send(model.state_dict(), version=7)
            body = {"prompt": PROMPT, "max_tokens": 1}
            answers = [server.complete(body, {"X-Crosscard-Min-Version": each}) for each in ("7", "8", "soon", "-1")]
        assert answers[0][0]["choices"] and answers[1:] == [409, 400, 400]

    def test_a_server_whose_weights_are_changed_behind_our_back_is_caught_up(self, server, connect, model, caplog):
        with connect(delta=True) as sync:
            number = sync.send(uniform(model.state_dict())).version
            server.spoil()
            assert all(from_uniform(server.generate(PROMPT, 2)))
            wait_until(lambda: "has been caught up" in caplog.text)
            assert server.version == str(number)
            assert len(sync.send(model.state_dict()).caught_up) == 1
        server.spoil()
        assert server.version == "default"
        assert not server.holds(server.model)  # which also puts back the vocabulary's padding, as no sync does

    def test_nothing_stale_stays_in_the_prefix_cache(self, server, connect, model):
        prompt = list(range(3, 203))
        with connect() as sync:
            sync.send(model.state_dict())
            server.generate(prompt, 2)
            sync.send(scaled(model.state_dict()))
        after = server.generate(prompt, 2)
        server.clear_cache()
        assert server.generate(prompt, 2) == after

    def test_a_killed_trainer_is_survived(self, server, connect, model, tmp_path):
        first, second = uniform(model.state_dict()), scaled(model.state_dict())
        torch.save((first, second), tmp_path / "versions.pt")

        def kill_a_trainer(stage_mb):
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["tests.vllm.doomed_trainer"])
            doomed = context.Process(target=trainer.run, args=(connect, tmp_path / "versions.pt", stage_mb))
            doomed.start()
            doomed.join(120)
            assert doomed.exitcode == -9

        kill_a_trainer(stage_mb=64)  # while it stages
        assert all(from_uniform(server.generate(PROMPT, 2)))

        kill_a_trainer(stage_mb=0)  # after its first write
        server.ask_to_resume()
        with ThreadPoolExecutor(1) as client:
            response = client.submit(server.generate, PROMPT, 2)
            try:
                assert wait([response], 0.5).not_done
                server.ask_to_resume()
                assert server.paused
            finally:
                with connect() as sync:
                    assert sync.send(second).mode == "dense"
            assert not any(from_uniform(response.result()))
        model.load_state_dict(second)
        model.save_pretrained(tmp_path)
        assert server.holds(tmp_path)
