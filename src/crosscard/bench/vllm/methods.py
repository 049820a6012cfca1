"""The ways of syncing a server that the benchmark times. Each call returns when the server runs again."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

import crosscard
from crosscard.bench.vllm.extension import join_gloo
from crosscard.bench.vllm.rows import Row, Task
from crosscard.bench.weights import Weights
from crosscard.errors import CrosscardError
from crosscard.http_client import request
from crosscard.sync.report import Report


class Synced(NamedTuple):
    """What a method knows of the sync that it has just made."""

    pause_seconds: float
    report: Report | None = None
    held_seconds: float | None = None


class Routes:
    """The server's HTTP routes, as the baselines use them."""

    def __init__(self, url: str, timeout: float, scheduler_sleeps: bool) -> None:
        self.url, self._timeout, self._scheduler_sleeps = url, timeout, scheduler_sleeps

    def post(self, path: str, body: object = None) -> Any:
        return msgspec.json.decode(self.send(path, body) or b"null")

    def send(self, path: str, body: object) -> bytes:
        reply = request("POST", self.url + path, self._timeout, json=msgspec.json.encode(body or {}))
        if reply.status != 200:
            raise CrosscardError(f"The server answered {path} with {reply.status}: {reply.content[:300]!r}")
        return reply.content

    def call(self, method: str, *arguments: object) -> Any:
        return self.post("/collective_rpc", {"method": method, "args": list(map(str, arguments))})["results"][0]

    def while_paused(self, update: Callable[[], object], mode: str) -> Synced:
        """The quickest safe pause that vLLM's own routes give: `/pause` would add a fixed 20 ms."""
        started = time.perf_counter()
        self.post(f"/sleep?level=0&mode={mode}" if self._scheduler_sleeps else f"/pause?mode={mode}")
        self.post("/reset_prefix_cache?reset_running_requests=true")
        update()
        self.post("/wake_up?tags=scheduling" if self._scheduler_sleeps else "/resume")
        return Synced(time.perf_counter() - started)


@contextlib.contextmanager
def opened(row: Row, weights: Weights, routes: Routes, task: Task) -> Iterator[Callable[[], Synced]]:
    if row.method == "crosscard":
        with crosscard.VLLMSync(routes.url, pause=row.pause, timeout=task.timeout) as sync:

            def send() -> Synced:
                report = sync.send(weights.tensors)
                return Synced(report.pause_seconds or 0.0, report)

            def send_async() -> Synced:
                started = time.perf_counter()
                handle = sync.send_async(weights.tensors)
                held, report = time.perf_counter() - started, handle.result()
                return Synced(report.pause_seconds or 0.0, report, held)

            yield send_async if row.background else send
        return
    with ThreadPoolExecutor(1) as pool:
        update = _gloo(weights, routes, task, pool) if row.method == "gloo" else _ipc(weights, routes, row)
        yield lambda: routes.while_paused(update, row.pause)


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
