"""OpenRLHF's own command runs GRPO: two ZeRO-3 ranks feed two vLLM engines through crosscard."""

import copy
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import crosscard
from tests.frameworks import cluster, openrlhf_on_cpu

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]
STEPS = 4


def flags(folder, model):
    rows = [json.dumps({"input": text}) for text in cluster.prompts(2 * STEPS)]
    (data := folder / "prompts.jsonl").write_text("\n".join(rows))
    return f"""
        --actor.model_name_or_path {model} --actor.num_gpus_per_node 2 --actor.adam.lr 3e-6
        --actor.lr_scheduler constant --ds.zero_stage 3 --ds.attn_implementation sdpa
        --vllm.num_engines 2 --vllm.tensor_parallel_size 1 --vllm.enforce_eager --vllm.enable_prefix_caching
        --algo.advantage.estimator group_norm --algo.kl.init_coef 0
        --reward.remote_url {Path(__file__).with_name("reward.py")}
        --data.prompt_dataset {data} --data.input_key input --data.max_len 64 --data.dataloader_num_workers 0
        --rollout.batch_size 2 --rollout.n_samples_per_prompt 2 --rollout.max_new_tokens 8 --rollout.micro_batch_size 2
        --train.batch_size 4 --train.micro_batch_size 2 --ckpt.output_dir {folder}/trained --ckpt.path {folder}/ckpt
    """.split()


def keep_reports(actor):
    from crosscard.integrations.vllm.actors.client import ActorSync

    send, actor.reports = ActorSync.send, []
    ActorSync.send = lambda *args: actor.reports.append(send(*args)) or actor.reports[-1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The run, once it has trained and saved. Its actors live on, as this keeps their handles."""
    folder = tmp_path_factory.mktemp("openrlhf")
    hook = {"worker_process_setup_hook": "tests.frameworks.openrlhf_on_cpu.install"}
    with cluster.ray_node(folder, cpus=8, gpus=5, runtime_env=hook, DS_ACCELERATOR="cpu") as ray:
        pytest.importorskip("openrlhf")
        openrlhf_on_cpu.install()
        crosscard.enable_openrlhf(delta=True, timeout=300)
        from openrlhf.trainer.ray.launcher import RayActorGroup

        run = SimpleNamespace(ray=ray, folder=folder, model=cluster.save_model(folder / "model", "tied"))
        init = RayActorGroup.async_init_model_from_pretrained

        def watched(group, strategy, model, steps, engines):
            run.group, run.strategy, run.engines = group, strategy, engines
            group._actor_handlers[0].__ray_call__.remote(keep_reports)
            return init(group, strategy, model, steps, engines)

        with (
            mock.patch.object(RayActorGroup, "async_init_model_from_pretrained", watched),
            mock.patch.object(sys, "argv", ["train", *flags(folder, run.model)]),
        ):
            runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")
        yield run


def on_rank_zero(run, function, group=None):
    return run.ray.get((group or run.group)._actor_handlers[0].__ray_call__.remote(function), timeout=300)


def on_engines(run, method):
    return run.ray.get([getattr(engine, method).remote() for engine in run.engines], timeout=300)


def paused(run):
    at = on_rank_zero(run, lambda actor: actor.trainer._crosscard._sync._rendezvous)
    asked = [engine.crosscard_answer.remote({"type": "Inspect"}, at.address, at.token) for engine in run.engines]
    return [each["status"]["paused"] for each in run.ray.get(asked, timeout=300)]


def broadcast(run, group=None):
    run.ray.get((group or run.group).async_run_method("broadcast_to_vllm"), timeout=600)


def differences(run, checkpoint):
    return [cluster.in_workers(engine, cluster.differences_from, str(checkpoint))[0] for engine in run.engines]


def test_each_later_step_is_a_delta_and_the_weights_end_equal(run):
    first, *later = on_rank_zero(run, lambda actor: actor.reports)
    assert (first.mode, len(later)) == ("dense", STEPS - 1)
    for report in later:
        assert (report.mode, report.verified, report.staged) == ("delta", "weights", True)
        assert 0 < report.changed < 0.5
    assert differences(run, run.folder / "trained") == [[], []]
    assert all(differences(run, run.model))  # so the weights did move


def test_an_engine_that_hangs_ends_the_sync_and_stays_paused_until_the_next(run):
    """With the calls that OpenRLHF's asynchronous trainer makes around a sync, for a partial rollout."""
    on_rank_zero(run, lambda actor: cluster.shorten_timeout(actor.trainer._crosscard._sync, 3))
    cluster.in_workers(run.engines[1], cluster.stall_next_write, 10)
    on_engines(run, "pause_generation")
    with pytest.raises(crosscard.DeadlineError):
        broadcast(run)
    on_engines(run, "resume_generation")
    assert paused(run)[1]

    on_engines(run, "pause_generation")
    broadcast(run)  # the ranks are still in step, or this would hang in their gathers
    on_engines(run, "resume_generation")
    assert paused(run) == [False, False]
    assert differences(run, run.folder / "trained") == [[], []]


def test_a_new_trainer_with_whole_weights_takes_the_engines_over(run):
    from openrlhf.trainer.ray.launcher import RayActorGroup
    from openrlhf.trainer.ray.ppo_actor import PolicyModelActor

    strategy = copy.deepcopy(run.strategy)
    strategy.stage = strategy.args.ds.zero_stage = 2
    group = RayActorGroup(1, 1, PolicyModelActor)
    group._actor_handlers[0].__ray_call__.remote(keep_reports)
    run.ray.get(group.async_init_model_from_pretrained(strategy, run.model, STEPS, run.engines), timeout=600)
    for _ in range(2):
        broadcast(run, group)
    assert [report.mode for report in on_rank_zero(run, lambda actor: actor.reports, group)] == ["dense", "delta"]
    assert differences(run, run.model) == [[], []]
