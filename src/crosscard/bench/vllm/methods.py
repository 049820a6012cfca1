"""The ways of syncing a server that the benchmark times. Each call returns when the server runs again."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import torch
import urllib3

import crosscard
from crosscard.bench.rig import Sample, Sync, synchronize
from crosscard.bench.rows import Row, Task
from crosscard.bench.vllm.command import vllm_release
from crosscard.bench.vllm.extension import join_gloo
from crosscard.bench.vllm.load import Load
from crosscard.bench.vllm.model import config_for, groups_for
from crosscard.bench.weights import Weights
from crosscard.sync.weights import manifest_of


class Routes:
    """The server's HTTP routes, as the baselines use them."""

    def __init__(self, timeout: float) -> None:
        self.url, self._timeout = os.environ["CROSSCARD_SERVER_URL"], timeout
        self._scheduler_sleeps = vllm_release() >= (0, 22)

    def post(self, path: str, body: object = None) -> urllib3.BaseHTTPResponse:
        once = {"Connection": "close"}  # a server may close a kept connection just as it is used
        url, timeout = self.url + path, self._timeout
        reply = urllib3.request("POST", url, json=body or {}, headers=once, timeout=timeout, retries=False)
        if reply.status != 200:
            raise crosscard.CrosscardError(f"The server answered {path} with {reply.status}: {reply.data[:300]!r}")
        return reply

    def call(self, method: str, *arguments: object) -> Any:
        return self.post("/collective_rpc", {"method": method, "args": list(map(str, arguments))}).json()["results"][0]

    def while_paused(self, update: Callable[[], object], mode: str, sample: Sample) -> None:
        """The quickest safe pause that vLLM's own routes give: `/pause` would add a fixed 20 ms."""
        started = time.perf_counter()
        self.post(f"/sleep?level=0&mode={mode}" if self._scheduler_sleeps else f"/pause?mode={mode}")
        self.post("/reset_prefix_cache?reset_running_requests=true")
        update()
        self.post("/wake_up?tags=scheduling" if self._scheduler_sleeps else "/resume")
        sample.pause_seconds = time.perf_counter() - started


class ServerRig:
    """The trainer holds a mapping of names to bf16 tensors, or a model that follows those."""

    def __init__(self, task: Task, device: torch.device, rank: int) -> None:
        self._task, self._routes = task, Routes(task.timeout)
        self._weights = Weights(task.nbytes, device, fused=False, groups=groups_for(task.nbytes))
        self._load = Load(self._routes.url, task.timeout)  # which ends with this process
        self._model: torch.nn.Module | None = None

    def prepare(self, row: Row) -> None:
        self._weights.choose_share(row.share)
        self._model = None  # frees the last row's first
        if row.module:
            self._model = _module(self._task.nbytes, self._weights, getattr(torch, row.module))

    @contextlib.contextmanager
    def opened(self, row: Row) -> Iterator[Sync]:
        task, weights, routes = self._task, self._weights, self._routes
        if row.method == "sparse-disk":
            with tempfile.TemporaryDirectory(prefix="crosscard-", dir="/dev/shm") as folder:
                yield _sparse_disk(weights, routes, folder)
            return
        if row.method != "crosscard":
            with ThreadPoolExecutor(1) as pool:
                update = _gloo(weights, routes, task, pool) if row.method == "gloo" else _ipc(weights, routes, row)
                yield lambda sample: routes.while_paused(update, row.pause, sample)
            return
        # The check of behaviour is due at few syncs, so it would show in no median.
        with crosscard.VLLMSync(routes.url, pause=row.pause, timeout=task.timeout, check=None) as sync:
            named = dict(self._model.named_parameters()) if self._model else weights.tensors
            manifest = manifest_of(named) if row.stream else None

            def send(sample: Sample) -> None:
                started, sent = time.perf_counter(), iter(named.items()) if row.stream else self._model or named
                if not row.background:
                    return sample.note(sync.send(sent, manifest))
                handle = sync.send_async(sent, manifest)
                sample.held_seconds = time.perf_counter() - started
                return sample.note(handle.result())

            yield send

    @contextlib.contextmanager
    def step(self, row: Row, version: int, sample: Sample) -> Iterator[None]:
        self._weights.become(version)
        for name, parameter in self._model.named_parameters() if self._model else ():
            parameter.data.copy_(self._weights.tensors[name])
        synchronize(self._weights.device)
        with self._load.running() if row.busy else contextlib.nullcontext():
            time.sleep(row.idle_seconds)
            yield
        sample.stall_seconds = self._load.stall if row.busy else None
        if not self._routes.call("bench_holds", self._task.nbytes, row.share, version)["equal"]:
            raise crosscard.ChecksumError(f"Row {row.key!r} left the server with wrong weights at version {version}.")


def save_checkpoint(nbytes: float, folder: Path) -> None:
    """Version 0, which `sparse_disk` patches."""
    from safetensors.torch import save_file

    weights = Weights(nbytes, torch.device("cpu"), fused=False, groups=groups_for(nbytes))
    weights.become(0)
    save_file(weights.tensors, folder / "model.safetensors")


def _module(nbytes: float, weights: Weights, dtype: torch.dtype) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_for(nbytes)), dtype=dtype)
    model.load_state_dict({name: each.to(dtype) for name, each in weights.tensors.items()}, strict=False, assign=True)
    model.tie_weights()
    return cast(torch.nn.Module, model)


def _sparse_disk(weights: Weights, routes: Routes, folder: str) -> Sync:
    """The engine leaves it to the trainer to find the changes. They are published before the pause."""
    from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskTrainerInitInfo
    from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

    client = HTTPVLLMWeightSyncClient(routes.url)
    engine = WeightTransferTrainerFactory.trainer_init(
        SparseDiskTrainerInitInfo(rank=0, patch_dir=folder), client=client
    )
    weights.become(0)
    last = {name: tensor.flatten().clone() for name, tensor in weights.tensors.items()}

    def patches() -> Iterator[Any]:
        for name, tensor in weights.tensors.items():
            indices = (tensor.flatten().view(torch.int16) != last[name].view(torch.int16)).nonzero().flatten()
            last[name][indices] = values = tensor.flatten()[indices]
            yield SparseWeightPatch(name=name, indices=indices, values=values, full_shape=tuple(tensor.shape))

    def sync(sample: Sample) -> None:
        engine.publish(patches())
        routes.while_paused(engine.send_weights, "wait", sample)

    return sync


def _gloo(weights: Weights, routes: Routes, task: Task, pool: ThreadPoolExecutor) -> Callable[[], None]:
    """One request, within which every tensor is broadcast and goes through the model's own loader."""
    store = str(Path(task.folder, "store"))
    joined = pool.submit(routes.call, "bench_join", store, task.timeout)
    group = join_gloo(store, 0, task.timeout)
    joined.result(task.timeout)

    def update() -> None:
        received = pool.submit(routes.call, "bench_receive", task.nbytes)
        for tensor in weights.tensors.values():
            group.broadcast(tensor.cpu() if tensor.is_xpu else tensor, 0).wait()
        received.result(task.timeout)

    return update


def _ipc(weights: Weights, routes: Routes, row: Row) -> Callable[[], None]:
    from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    class Model(torch.nn.Module):
        def named_parameters(self, *_: Any, **__: Any) -> Any:
            return iter(weights.tensors.items())

    packing = {"packed": True, "packed_buffer_size_bytes": row.buffer_bytes} if row.buffer_bytes else {}
    engine = WeightTransferTrainerFactory.trainer_init(
        IPCTrainerInitInfo(rank=0, **packing), client=HTTPVLLMWeightSyncClient(routes.url), source=ModuleSource(Model())
    )
    update: Callable[[], None] = engine.send_weights
    return update
