"""Runs vLLM's real XPU start-up on a host with no Intel card.

vLLM's XPU platform, configuration, plugin loading, workers and process groups are the real ones. The stand-ins are
the torch calls that reach a card, the compiled kernels, the model runner (which allocates on the card), and gloo in
the place of XCCL. Importing vLLM is slow, so one process does it and then forks for each case.

`.ci/matrix vllm` tries other releases.
"""

import contextlib
import copyreg
import functools
import inspect
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

MODEL = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_embd": 128, "n_head": 2, "n_layer": 2}
FORK = multiprocessing.get_context("fork")


def start_workers(env, cards=4, worker_env=None, prelude="", **arguments):
    """What each worker did in `init_device`. `worker_env` has further variables for each, in order."""
    case = {"env": env, "cards": cards, "worker_env": worker_env, "prelude": prelude}
    workers = _ask("_start_workers", arguments=arguments, **case)
    assert isinstance(workers, list), workers["traceback"]
    return workers


def placed(index, **rest):
    """The report of a worker whose every use of a card is `xpu:index`."""
    device = f"xpu:{index}"
    agreed = {"bound": index, "queried": [index], "device": device, "runner": device, "groups": [device]}
    return agreed | {"first": mock.ANY, "mask": None, "config_kept": True} | rest


def spawn(env, **arguments):
    """The masks that vLLM's real spawning code gives each engine, and each worker of each engine."""
    return _ask("_spawn", env=env, arguments=arguments)


def parse_serve(words):
    """What vLLM's own parser makes of the words after `vllm`."""
    return _ask("_parse_serve", words=words)


def vllm_release():
    return tuple(_ask("_release"))


def _ask(function, **case):
    host = _host()
    print(json.dumps([function, case]), file=host.stdin, flush=True)
    return json.loads(host.stdout.readline())


@functools.cache
def _host():
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=os.environ | quiet | local,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


class Hardware:
    cards = 4
    bound = None
    queried = ()

    def count(self):
        mask = os.environ.get("ZE_AFFINITY_MASK")
        return sum(int(entry) < self.cards for entry in mask.split(",")) if mask else self.cards

    def index(self, device):
        index = (self.bound or 0) if device is None else device if isinstance(device, int) else device.index
        if not 0 <= index < self.count():
            raise RuntimeError(f"The device index is out of range: {index}")
        return index

    def bind(self, device):
        self.bound = self.index(device)

    def properties(self, device=None):
        self.queried += (self.index(device),)
        return SimpleNamespace(total_memory=12 << 30, name="Arc B580")

    def memory(self, device=None):
        return (self.properties(device).total_memory,) * 2


hardware = Hardware()


def _load_vllm():
    import torch

    kernels = ("", "._C", "._moe_C", "._xpu_C", ".flash_attn_interface", ".fused_moe_interface")
    sys.modules.update({f"vllm_xpu_kernels{name}": mock.MagicMock(__spec__=mock.Mock()) for name in kernels})
    for name in ("intel_extension_for_pytorch", "vllm._xpu_ops", "vllm._ipex_ops"):
        sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())
    for module in (torch.xpu, torch.accelerator):
        module.device_count = hardware.count
        module.empty_cache = lambda: None
        module.memory_stats = lambda device=None: {}
        module.memory_reserved = lambda device=None: 0
    torch.xpu.set_device = torch.accelerator.set_device_index = hardware.bind
    torch.xpu.get_device_properties = hardware.properties
    torch.xpu.get_device_name = lambda device=None: "Arc B580"
    torch.xpu.mem_get_info = torch.accelerator.get_memory_info = hardware.memory
    torch.ops._C_cache_ops.getMemoryInfo = hardware.memory
    torch.Tensor.xpu = lambda tensor: tensor

    with mock.patch("torch.xpu.is_available", lambda: True), mock.patch("torch.distributed.is_xccl_available"):
        from vllm.platforms import current_platform
    type(current_platform).dist_backend = "gloo"

    import vllm.engine.arg_utils  # noqa: F401
    from vllm.model_executor.models import ModelRegistry, gpt2
    from vllm.v1.worker import xpu_worker

    ModelRegistry.register_model("GPT2LMHeadModel", gpt2.GPT2LMHeadModel)  # spares vLLM a subprocess to inspect it
    xpu_worker.XPUWorker._validate_triton = lambda _: None  # for the model runner, in 0.35
    for name in ("XPUModelRunner", "XPUModelRunnerV2"):
        setattr(xpu_worker, name, lambda config, device: SimpleNamespace(device=device))


def _release():
    from vllm import __version_tuple__

    return __version_tuple__[:2]


def _parse_serve(words):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return json.loads(json.dumps(vars(parser.parse_args(words)), default=repr))


def _config(arguments):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(model=".", skip_tokenizer_init=True, enforce_eager=True, **arguments).create_engine_config()


def _start_workers(env, cards, worker_env, prelude, arguments):
    os.environ.update(env)
    hardware.cards = cards
    exec(prelude, {})
    config = _config(arguments)
    hardware.queried = ()
    parallel = config.parallel_config
    ranks = [(engine, rank) for engine in range(parallel.data_parallel_size) for rank in range(parallel.world_size)]
    changes = worker_env or [{}] * len(ranks)
    stores = tempfile.mkdtemp(dir=".")
    return _in_forks(
        [(_init_device, config, *at, os.path.abspath(stores), env) for at, env in zip(ranks, changes, strict=True)]
    )


def _init_device(config, engine, rank, stores, env):
    from vllm.distributed import parallel_state
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    os.environ.update(env)
    parallel = config.parallel_config
    # As EngineCoreProc.run_engine_core sets up an engine of a dense model.
    parallel.data_parallel_index = parallel.data_parallel_rank_local = engine
    parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    wrapper = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
    keywords = {"local_rank": rank, "rank": rank, "distributed_init_method": f"file://{stores}/{engine}"}
    wrapper.init_worker([keywords | {"vllm_config": config, "shared_worker_lock": FORK.Lock()}])
    wrapper.init_device()
    worker = wrapper.worker
    return {
        "bound": hardware.bound,
        "queried": sorted(set(hardware.queried)),
        "device": str(worker.device),
        "runner": str(worker.model_runner.device),
        "groups": sorted({str(group().device) for group in parallel_state._groups.values()}),
        "first": parallel_state.is_local_first_rank(),
        "mask": os.environ.get("ZE_AFFINITY_MASK"),
        "config_kept": worker.parallel_config is parallel and parallel.data_parallel_backend == "mp",
    }


def _spawn(env, arguments):
    try:
        return _spawn_engines(env, arguments)
    except Exception as error:
        started = len(multiprocessing.active_children()) + len(list(Path(os.environ["REPORTS"]).iterdir()))
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc(), "started": started}


def _spawn_engines(env, arguments):
    from vllm.v1.engine import core, utils

    os.environ.update(env)
    os.environ["REPORTS"] = os.path.abspath(tempfile.mkdtemp(dir="."))
    config = _config(arguments)
    copyreg.pickle(type(config), lambda _: (dict, ()))  # the children only report, and need not import vLLM
    core.EngineCoreProc.run_engine_core = staticmethod(report_masks)
    manager = _call(
        utils.CoreEngineProcManager,
        target_fn=report_masks,
        executor_class=object,
        local_engine_count=config.parallel_config.data_parallel_size,
        start_index=0,
        local_start_index=0,
        vllm_config=config,
    )
    engines = [_report_of(process) for process in manager.processes]
    workers = _in_forks([(_spawn_workers, config, masks) for masks in engines])
    return {"front": os.environ.get("ZE_AFFINITY_MASK"), "engines": engines, "workers": workers}


def _spawn_workers(config, masks):
    from vllm.v1.executor.multiproc_executor import WorkerProc

    os.environ.update(masks)
    WorkerProc.worker_main = staticmethod(report_masks)
    ranks = range(config.parallel_config.world_size)
    handles = [_call(WorkerProc.make_worker_process, vllm_config=config, local_rank=rank, rank=rank) for rank in ranks]
    return [_report_of(handle.proc) for handle in handles]


def _call(function, **known):
    """The parameters that do not bear on placement differ between releases, and get None."""
    return function(**{name: known.get(name) for name in inspect.signature(function).parameters})


def report_masks(**_):
    """Reads the environment that the process was born with, since a later change would miss the driver."""
    born = dict(entry.partition("=")[::2] for entry in Path("/proc/self/environ").read_text().split("\0"))
    masks = {name: born[name] for name in ("ZE_AFFINITY_MASK", "CROSSCARD_WORKER_MASKS") if name in born}
    Path(born["REPORTS"], str(os.getpid())).write_text(json.dumps(masks))


def _report_of(process):
    process.join(60)
    return json.loads(Path(os.environ["REPORTS"], str(process.pid)).read_text())


def _in_forks(calls):
    """Each call's result, or its error, from processes that run side by side."""

    def answer(pipe, function, *arguments):
        try:
            pipe.send(function(*arguments))
        except Exception as error:
            pipe.send({"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})

    pipes = [FORK.Pipe() for _ in calls]
    processes = [FORK.Process(target=answer, args=(far, *call)) for (_, far), call in zip(pipes, calls, strict=True)]
    for process in processes:
        process.start()
    results = [near.recv() if near.poll(120) else {"error": "no answer"} for near, _ in pipes]
    for process in processes:
        process.kill()
        process.join()
    return results


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(BrokenPipeError):
        os.chdir(folder)
        Path("config.json").write_text(json.dumps(MODEL))
        _load_vllm()
        for line in sys.stdin:
            function, case = json.loads(line)
            [result] = _in_forks([(functools.partial(globals()[function], **case),)])
            print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
