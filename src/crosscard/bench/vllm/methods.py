"""The ways of syncing a server that the benchmark times. Each call returns when the server runs again."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import urllib3

import crosscard
from crosscard.bench.rig import Sample, Sync, synchronize
from crosscard.bench.rows import Row, Task
from crosscard.bench.vllm.command import vllm_release
from crosscard.bench.vllm.extension import join_gloo
from crosscard.bench.vllm.load import Load
from crosscard.bench.vllm.model import groups_for
from crosscard.bench.weights import Weights

SETTLING_SECONDS = 0.05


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
    """The trainer holds a mapping of names to tensors."""

    def __init__(self, task: Task, device: torch.device, rank: int) -> None:
        self._task, self._routes = task, Routes(task.timeout)
        self._weights = Weights(task.nbytes, device, fused=False, groups=groups_for(task.nbytes))
        self._load = Load(self._routes.url, task.timeout)  # which ends with this process

    def prepare(self, row: Row) -> None:
        self._weights.choose_share(row.share)

    @contextlib.contextmanager
    def opened(self, row: Row) -> Iterator[Sync]:
        task, weights, routes = self._task, self._weights, self._routes
        if row.method != "crosscard":
            with ThreadPoolExecutor(1) as pool:
                update = _gloo(weights, routes, task, pool) if row.method == "gloo" else _ipc(weights, routes, row)
                yield lambda sample: routes.while_paused(update, row.pause, sample)
            return
        with crosscard.VLLMSync(routes.url, pause=row.pause, timeout=task.timeout) as sync:

            def send_async(sample: Sample) -> None:
                started = time.perf_counter()
                handle = sync.send_async(weights.tensors)
                sample.held_seconds = time.perf_counter() - started
                sample.note(handle.result())

            yield send_async if row.background else lambda sample: sample.note(sync.send(weights.tensors))

    @contextlib.contextmanager
    def step(self, row: Row, version: int, sample: Sample) -> Iterator[None]:
        self._weights.become(version)
        synchronize(self._weights.device)
        with self._load.running() if row.busy else contextlib.nullcontext():
            time.sleep(SETTLING_SECONDS)
            yield
        sample.stall_seconds = self._load.stall if row.busy else None
        if not self._routes.call("bench_holds", self._task.nbytes, row.share, version)["equal"]:
            raise crosscard.ChecksumError(f"Row {row.key!r} left the server with wrong weights at version {version}.")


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
