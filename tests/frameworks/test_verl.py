"""verl's own separated trainer runs GRPO: two FSDP2 ranks feed a vLLM replica of two workers through crosscard."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from crosscard import DeadlineError, UsageError
from tests.frameworks import cluster

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]
STEPS = 4


def overrides(folder, model):
    import pandas

    rows = [
        {"prompt": [{"role": "user", "content": text}], "data_source": "words", "reward_model": {"ground_truth": ""}}
        for text in cluster.prompts(64)
    ]
    pandas.DataFrame(rows).to_parquet(data := folder / "prompts.parquet")
    sections = {
        "data": f"train_files={data} val_files={data} train_batch_size=2 max_prompt_length=16 max_response_length=8 "
        "dataloader_num_workers=0",
        "algorithm": "adv_estimator=grpo",
        "reward": f"num_workers=1 custom_reward_function.path={Path(__file__).with_name('reward.py')}",
        "transfer_queue": "backend.SimpleStorage.num_data_storage_units=1",
        "trainer": f"device=cpu n_gpus_per_node=2 total_training_steps={STEPS} val_before_train=False logger=[file] "
        f"default_local_dir={folder} v1.trainer_mode=separate_async v1.separate_async.parameter_sync_step=1",
        "actor_rollout_ref": f"hybrid_engine=False model.path={model} model.use_remove_padding=False",
        "+actor_rollout_ref.model": "override_config.attn_implementation=sdpa",
        "actor_rollout_ref.actor": "strategy=fsdp2 ppo_mini_batch_size=2 ppo_micro_batch_size_per_gpu=2 optim.lr=3e-6 "
        "checkpoint.save_contents=[hf_model]",
        "actor_rollout_ref.rollout": "name=vllm nnodes=1 n_gpus_per_node=2 tensor_model_parallel_size=2 n=2 "
        "enforce_eager=True max_num_seqs=8 max_num_batched_tokens=256 agent.num_workers=1 "
        "calculate_log_probs=True log_prob_micro_batch_size_per_gpu=2 checkpoint_engine.backend=crosscard",
        "+actor_rollout_ref.rollout": "enable_sleep_mode=False checkpoint_engine.engine_kwargs.crosscard.delta=True "
        "checkpoint_engine.engine_kwargs.crosscard.timeout=300 engine_kwargs.vllm.kv_cache_memory_bytes=16M",
    }
    return [f"{section}.{each}" for section, text in sections.items() for each in text.split()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The run, once it has trained. This process is its controller, so its actors live on."""
    folder = tmp_path_factory.mktemp("verl")
    variables = {
        "VERL_USE_EXTERNAL_MODULES": "tests.frameworks.verl_on_cpu",
        "VERL_PLATFORM": "cpu",
        "VERL_LOGGING_LEVEL": "WARNING",  # at INFO, verl 0.9.1 fails in a log call when there is no hybrid engine
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "TRANSFER_QUEUE_ENABLE": "1",
        "VLLM_CPU_KVCACHE_SPACE": None,
    }
    with cluster.ray_node(folder, cpus=16, gpus=4, **variables) as ray:
        pytest.importorskip("verl")
        import hydra
        from verl.trainer.main_ppo import TaskRunnerV1

        model = cluster.save_model(folder / "model", "tied")
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", overrides(folder, model))
        run = TaskRunnerV1.__ray_actor_class__()
        run.run(config)
        run.ray, run.folder, run.model = ray, folder, model
        run.manager = run.trainer.standalone_checkpoint_manager
        (run.server,) = run.trainer.standalone_server_manager.server_handles
        yield run


def assert_exact(run, name):
    """The workers hold, to the bit, what vLLM loads from a checkpoint that verl saves now."""
    run.trainer.actor_rollout_wg.save_checkpoint(str(run.folder / name))
    assert cluster.in_workers(run.server, cluster.differences_from, str(run.folder / name / "huggingface")) == [[], []]


def test_each_step_is_a_delta_and_the_weights_end_equal(run):
    logged = [json.loads(line)["data"] for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [each["crosscard/delta"] for each in logged] == [1] * STEPS
    assert all(0 < each["crosscard/changed"] < 0.5 for each in logged)
    assert_exact(run, "trained")
    assert all(cluster.in_workers(run.server, cluster.differences_from, run.model))  # so the weights did move
    assert run.ray.get(run.server.__ray_call__.remote(lambda server: server.global_steps)) == STEPS


def test_a_worker_that_hangs_ends_the_sync_and_stays_paused_until_the_next(run):
    def hurry(worker):
        (actor,) = worker.worker_dict.values()
        cluster.shorten_timeout(actor.checkpoint_engine._sync, 3)

    run.ray.get(run.trainer.actor_rollout_wg.workers[0].__ray_call__.remote(hurry))
    cluster.in_workers(run.server, cluster.stall_next_write, 10)
    with pytest.raises(DeadlineError):
        run.manager.update_weights(STEPS + 1)
    run.manager.resume_generation_replicas()
    assert cluster.on_engine(run.server, "is_paused")
    assert run.ray.get(run.server.__ray_call__.remote(lambda server: server.global_steps)) == STEPS

    # The ranks are still in step, or this would hang in their gathers.
    assert run.manager.update_weights(STEPS + 1)["crosscard/delta"] == 0
    assert not cluster.on_engine(run.server, "is_paused")
    assert_exact(run, "recovered")


@pytest.mark.parametrize(
    ("override", "cause"),
    [("model.lora_rank=4", "lora.merge=True"), ("rollout.quantization=fp8", "quantised")],
)
def test_a_replica_that_would_run_another_policy_is_refused(run, override, cause):
    import hydra
    from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        listed = [*overrides(run.folder, run.model), f"actor_rollout_ref.{override}"]
        config = hydra.compose("ppo_trainer", listed).actor_rollout_ref
    replica = get_rollout_replica_class("vllm")(9, config.rollout, config.model)
    replica.rollout_mode = RolloutMode.STANDALONE
    with pytest.raises(UsageError, match=cause):
        asyncio.run(replica.launch_servers())


def test_a_quantised_checkpoint_is_refused(run):
    from crosscard.integrations.verl.server import CrosscardServer

    server = object.__new__(CrosscardServer)
    server.model_config = SimpleNamespace(hf_config=SimpleNamespace(quantization_config={"quant_method": "fp8"}))
    with pytest.raises(UsageError, match="quantised checkpoint"):
        server._validate_configs()


def test_a_replica_that_crosscard_did_not_start_is_refused(run):
    engine = run.manager.backend_cls(bucket_size=0)
    with pytest.raises(UsageError, match=r"rollout\.name=vllm"):
        engine.build_topology(1, 1, [engine.prepare(), engine.prepare()])
