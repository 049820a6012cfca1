"""A Ray node on loopback, a tiny model for it, and a look inside an engine's workers."""

import asyncio
import contextlib
import copy
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.vllm import models, serving
from tests.vllm.probe import Probe
from tests.waiting import wait_until

WORDS = [f"w{number}" for number in range(497)]


@contextlib.contextmanager
def ray_node(folder, cpus, gpus, runtime_env=None, **variables):
    """The CPUs and GPUs are only counted, for the frameworks' placement groups. No worker starts early."""
    # Without this file Ray asks the cloud metadata addresses where it runs, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = serving.environment(
        HOME=str(folder),
        VLLM_CACHE_ROOT=os.environ.get("VLLM_CACHE_ROOT", os.path.expanduser("~/.cache/vllm")),
        HF_HUB_OFFLINE="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",  # Ray would report that the stats are off.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this keeps Ray on loopback.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_worker_register_timeout_seconds="600",
        RAY_DEDUP_LOGS="0",
        TORCHDYNAMO_DISABLE="1",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # for `in_workers`
        **variables,
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - environment.keys():
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        before = set(psutil.Process().children(recursive=True))
        try:
            small = {"object_store_memory": 100 << 20, "include_dashboard": False}
            ray.init("local", num_cpus=cpus, num_gpus=gpus, runtime_env=runtime_env, **small)
            assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
            yield ray
        finally:
            started = set(psutil.Process().children(recursive=True)) - before
            ray.shutdown()
            for process in started:  # an engine outlives an actor that is killed
                with contextlib.suppress(psutil.Error):
                    process.kill()


def save_model(folder, kind):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from tokenizers.pre_tokenizers import WhitespaceSplit
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({word: at for at, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}, "<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(folder)
    return models.save_tiny(kind, folder, dtype="bfloat16")


def prompts(count):
    return [" ".join(WORDS[5 * number : 5 * number + 5]) for number in range(count)]


def in_workers(actor, function, *args):
    """What `function(worker, *args)` gives in each vLLM worker of `actor`."""
    return on_engine(actor, "collective_rpc", function, args=args)


def on_engine(actor, method, *given, **named):
    import ray

    def begin(host):  # Ray may call this on the actor's event loop, so it cannot wait
        engine = host._crosscard_engine()
        call = getattr(engine, method)(*given, **named)
        host.asked = asyncio.run_coroutine_threadsafe(call, engine.output_handler.get_loop())

    def ask(call):
        return ray.get(actor.__ray_call__.remote(call), timeout=300)

    ask(begin)
    wait_until(lambda: ask(lambda host: host.asked.done()), 300)
    return ask(lambda host: host.asked.result())


def differences_from(worker, checkpoint):
    """`Probe.differences_from`, for a worker that may have started from dummy weights."""
    config = copy.copy(worker.vllm_config)
    config.load_config = copy.copy(config.load_config)
    config.load_config.load_format = "auto"
    return Probe.differences_from(SimpleNamespace(vllm_config=config, get_model=worker.get_model), checkpoint)


def stall_next_write(worker, seconds):
    """The worker hangs once, when it has opened its weights for a version."""
    target = worker._crosscard_worker.target

    def open_and_hang():
        del target.open
        routes = target.open()
        time.sleep(seconds)
        return routes

    target.open = open_and_hang


def shorten_timeout(sync, seconds):
    """For one sync, which must fail: the timeout that covers a loaded machine would take too long to run out."""
    sync._track.sender._waiter.timeout = seconds
