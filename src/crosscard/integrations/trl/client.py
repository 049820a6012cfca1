"""Replaces the weight sync of TRL's two vLLM clients. Generation stays TRL's own."""

import atexit
import functools
import inspect
import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from packaging.version import Version

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations import patching
from crosscard.integrations.trl import api_key, metrics, options, trainers
from crosscard.integrations.trl.block import SpooledBlock, StreamedBlock
from crosscard.integrations.trl.watch import Watch
from crosscard.integrations.vllm.client import VLLMSync
from crosscard.protocol import MAX_TIMEOUT, PauseMode
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report
from crosscard.trainer.addresses import server_urls

logger = logging.getLogger("crosscard")

_LEAST_TIMEOUT = 60.0
_connections: set["ServerConnection"] = set()


class ServerConnection:
    """One trainer's connection to its servers. `client` is the object through which a trainer uses it."""

    def __init__(self, url: str, timeout: float, pause: PauseMode | None, client: Any = None) -> None:
        own, named = server_urls(url), server_urls()
        self.urls = named if own[0] in named else own
        timeout = min(max(timeout, _LEAST_TIMEOUT), MAX_TIMEOUT)
        self._sync = VLLMSync(self.urls, pause=pause, timeout=timeout, **options.chosen)
        self.watch = Watch(self._sync._policy, self._sync._reached)
        self._client = client
        self._names_adapter = False
        self._block: SpooledBlock | StreamedBlock | None = None
        self._block_manifest: list[TensorSpec] | None = None
        self._sync.wait_for_servers()
        self.vllm_version = self._sync._servers[0].status.vllm_version
        _connections.add(self)

    def sends_adapter_of(self, model: torch.nn.Module) -> bool:
        return self._sync._sends_adapter_of(model)

    def send(
        self, weights: Iterable[tuple[str, torch.Tensor]] | torch.nn.Module, manifest: Sequence[Any] | None = None
    ) -> Report:
        """Send TRL's stream, or a PEFT model that this rank holds whole."""
        trainer, stream = trainers.owner_of(self._client), not isinstance(weights, torch.nn.Module)
        for other in _connections:  # the trainers of a notebook or a sweep take turns at the address
            if other is not self and (os.environ.get("CROSSCARD_ADDRESS") or set(other.urls) & set(self.urls)):
                other.release()
        try:
            if stream and self._sync._lora == "adapter" and trainer and hasattr(trainer.model, "peft_config"):
                raise UsageError(
                    "lora is 'adapter', but TRL merges this trainer's adapter itself, as it does under FSDP and "
                    "ZeRO-3, and in Online DPO and AsyncGRPO. Pass lora='auto' to enable_trl."
                )
            self._sync.wait_for_servers()  # a server that is restarting need not end the run
        except CrosscardError:
            if not isinstance(weights, torch.nn.Module):
                deque(weights, maxlen=0)  # other ranks wait in the iterator's collectives
            raise
        version = None
        if trainer:
            # TRL may send one step twice, or train again from the start, so here the number need not grow.
            version, self._sync._version = trainer.state.global_step + 1, None
            self._sync._policy.model, self._sync._policy.scores = trainer.model, trainers.runs_alone(trainer)
        report = self._sync.send(weights, manifest, version=version)
        if not stream or self._names_adapter:
            self._client.model, self._names_adapter = self._sync.model_name, self._sync._policy.adapter
        metrics.record(report)
        self.watch.report(report)
        return report

    def check_if_due(self) -> None:
        """For a trainer whose own pause kept the check from running, once it has resumed the servers."""
        if trainer := trainers.owner_of(self._client):
            self._sync._policy.check_if_due(trainer.model, self._sync._reached, lambda: None)

    def update(self, weights: Iterable[tuple[str, torch.Tensor]], manifest: Sequence[Any]) -> None:
        if self._block is None:
            self.send(weights, manifest)
        else:
            for name, tensor in weights:
                self._block.push(name, tensor)

    @contextmanager
    def block(self) -> Iterator[None]:
        if self._block is not None:
            raise UsageError("weight_update() blocks cannot be nested. Send each version in one block.")
        manifest, self._block_manifest = self._block_manifest, None
        block = self._block = SpooledBlock(self.send) if manifest is None else StreamedBlock(self.send, manifest)
        try:
            yield
        except BaseException:
            block.abandon()
            raise
        finally:
            self._block = None
        block.finish()
        self._block_manifest = block.manifest

    def release(self) -> None:
        """Let go of the address and the snapshot until the next sync, which is dense."""
        self._sync.close()

    def close(self) -> None:
        _connections.discard(self)
        self.release()


@atexit.register
def _close_all() -> None:
    for connection in list(_connections):
        connection.close()


class AsyncWeightTransfer:
    """Stands in for the `WeightTransferClient` of TRL's asynchronous trainers, which pause the server themselves."""

    def __init__(self, vllm_client: Any, weight_update_info: dict[str, Any], *_: Any, **options: Any) -> None:
        self._client = vllm_client
        info = weight_update_info
        self._manifest = list(zip(info["names"], info["dtype_names"], info["shapes"], strict=True))
        self._dtype = options.get("compute_dtype") or Counter(info["dtype_names"]).most_common(1)[0][0]
        self._connection: ServerConnection | None = None

    def init_weight_transfer(self) -> None:
        self._client.wait_for_server_ready()
        if (served := self._client.get_dtype().removeprefix("torch.")) != self._dtype:
            logger.warning(
                "The trainer computes in %s and the server in %s, which biases the importance ratio. Where the card "
                "allows it, make the server's --dtype and the trainer's agree.",
                self._dtype,
                served,
            )
        timeout = getattr(self._client, "timeout", None) or self._client.server_timeout
        self._connection = ServerConnection(self._client.server_url, timeout, pause=None, client=self)

    def pause(self) -> None:
        for client in self._clients():
            client.pause()

    def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        if self._connection is not None:
            self._connection.send(iterator, self._manifest)

    def resume(self) -> None:
        for client in self._clients():
            client.resume()
        if self._connection is not None:
            self._connection.check_if_due()

    def destroy(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _clients(self) -> list[Any]:
        if self._connection is None or len(self._connection.urls) == 1:
            return [self._client]
        return [type(self._client)(url) for url in self._connection.urls]


def install() -> None:
    patching.apply_now("trl-client", _patch)


def _patch(vllm_client: Any) -> None:
    client = vllm_client.VLLMClient
    construct = client.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        if not bound.arguments.keys() & {"base_url", "host", "server_port"} and (urls := server_urls()):
            bound.arguments["base_url"] = urls[0]
        self._crosscard_timeout = bound.arguments.get("connection_timeout", 0.0)
        self._crosscard = None
        construct(*bound.args, **bound.kwargs)

    def check_server(self: Any, *args: Any, **kwargs: Any) -> None:
        """The first call after the session is made."""
        api_key.authorise(self.session, self.base_url)
        wait_for_server(self, *args, **kwargs)

    def init_communicator(self: Any, device: object = 0) -> None:
        self.close_communicator()
        self._crosscard = ServerConnection(self.base_url, self._crosscard_timeout, pause="wait", client=self)
        # TRL tells the form of a server's replies by the vLLM installed beside the trainer, if there is one.
        served = Version(self._crosscard.vllm_version).release
        if served >= (0, 14):  # a build from a checkout without tags calls itself 0.1
            vllm_client._HAS_GENERATE_LOGPROBS = served >= (0, 32)

    def update_named_params(self: Any, metadata: Sequence[Any], named_params: Iterable[Any]) -> None:
        connection_of(self).update(named_params, metadata)

    def close_communicator(self: Any) -> None:
        if self._crosscard is not None:
            self._crosscard.close()
            self._crosscard = None

    def reset_prefix_cache(self: Any) -> None:
        """As TRL's, which fails on the empty reply of a vLLM before 0.26."""
        self.session.post(f"{self.base_url}/reset_prefix_cache", timeout=_LEAST_TIMEOUT).raise_for_status()

    def get_server_info(self: Any) -> Any:
        """GRPO asks whether the server returns sampling masks, which a vLLM before 0.28 has no setting for."""
        info = read_server_info(self)
        info["model_config"].setdefault("return_sampling_mask", False)
        return info

    if hasattr(client, "get_server_info"):
        read_server_info = client.get_server_info
        client.get_server_info = get_server_info
    wait_for_server, client.check_server = client.check_server, check_server
    client.__init__ = __init__
    client.init_communicator = init_communicator
    client.update_named_params = update_named_params
    client.weight_update = lambda self: connection_of(self).block()
    client.reset_prefix_cache = reset_prefix_cache
    client.close_communicator = close_communicator


def connection_of(client: Any) -> ServerConnection:
    connection: ServerConnection | None = client._crosscard
    if connection is None:
        raise UsageError("This VLLMClient has no connection for weights. Call its init_communicator() first.")
    return connection
