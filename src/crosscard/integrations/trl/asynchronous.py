"""TRL's asynchronous trainers: crosscard stages, pauses and sends their adapter, and they run on any device."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from crosscard.integrations.patching import ALL_TRL, Patch
from crosscard.integrations.trl import trainers
from crosscard.integrations.trl.connection import ServerConnection

logger = logging.getLogger("crosscard")

MODULES = (
    "trl.trainer.async_grpo_trainer",
    "trl.experimental.async_grpo.async_grpo_trainer",
    "trl.experimental.async_distillation.async_distillation_trainer",
)
ASYNC = Patch(
    "trl-async",
    "trl",
    MODULES,
    "An asynchronous trainer must sync through crosscard, adapter included, and make no call that needs CUDA.",
    ALL_TRL,
    "report",
)


class WeightTransfer:
    """Stands in for TRL's `WeightTransferClient`. The server goes on generating until the version is staged."""

    def __init__(self, vllm_client: Any, weight_update_info: dict[str, Any], *_: Any, **options: Any) -> None:
        self._client = vllm_client
        info = weight_update_info
        self._manifest = list(zip(info["names"], info["dtype_names"], info["shapes"], strict=True))
        self._dtype = options.get("compute_dtype") or Counter(info["dtype_names"]).most_common(1)[0][0]
        self._connection: ServerConnection | None = None
        self._announced: list[int] = []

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
        self._connection = ServerConnection(self._client.server_url, timeout, pause="continue", client=self)

    def pause(self) -> None:
        """TRL may now give its rollouts the next version, which the server does not hold yet. So keep that back."""
        if worker := self._rollout_worker():
            worker.update_model_version = self._announced.append

    def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        if self._connection is None:
            return
        trainer = trainers.owner_of(self)
        model = trainer and trainer.accelerator.unwrap_model(trainer.model)
        with _plain_attention(getattr(model, "config", None)):
            if hasattr(model, "peft_config") and trainers.runs_alone(trainer):
                self._connection.send(model)
            else:
                self._connection.send(iterator, self._manifest)

    def resume(self) -> None:
        if (worker := self._rollout_worker()) and vars(worker).pop("update_model_version", None):
            while self._announced:
                worker.update_model_version(self._announced.pop(0))

    def destroy(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _rollout_worker(self) -> Any:
        return getattr(trainers.owner_of(self), "rollout_worker", None)


@contextmanager
def _plain_attention(config: Any) -> Iterator[None]:
    """The check scores one plain sequence, and the trainer's own attention takes only packed ones."""
    if (packed := getattr(config, "_attn_implementation", None)) is None:
        yield
        return
    parts = {name: getattr(getattr(config, name), "_attn_implementation", None) for name in config.sub_configs}
    config._attn_implementation = "eager"
    try:
        yield
    finally:
        config._attn_implementation = {"": packed, **parts}


@ASYNC.changes
def _adapt(module: Any) -> None:
    own = vars(module)
    if "WeightTransferClient" not in own:  # only the old place of a trainer that has moved
        return
    own["WeightTransferClient"] = WeightTransfer
    if "select_adapter_sync" in own:  # TRL's own way is by file, with a slot for each version
        own["select_adapter_sync"] = lambda *_: False
    if peak := own.get("get_peak_flops_per_device"):
        own["get_peak_flops_per_device"] = lambda each, dtype: peak(each, dtype) if each.device.type == "cuda" else None
    if "_flash_attn" in own and not torch.cuda.is_available():
        own["_flash_attn"] = lambda: SimpleNamespace(flash_attn_varlen_func=packed_attention)


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    **_: object,
) -> torch.Tensor:
    """FlashAttention's causal call for packed sequences, of [tokens, heads, width], in torch's own operators.

    A sequence may have fewer queries than keys. Its last query then sees its last key.
    """
    outputs = []
    sizes = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    for parts in zip(query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True):
        queries, keys, values = (each.transpose(0, 1)[None] for each in parts)
        outputs.append(_attend(queries, keys, values, softmax_scale, window_size[0], softcap))
    return torch.cat([each[0].transpose(0, 1) for each in outputs])


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int, softcap: float
) -> torch.Tensor:
    attend, queries, keys = torch.nn.functional.scaled_dot_product_attention, query.shape[2], key.shape[2]
    if not softcap and not 0 <= window < keys - 1:
        # With a mask, torch's XPU kernel keeps every score. Queries in front, whose outputs are dropped, need none.
        padded = torch.nn.functional.pad(query, (0, 0, keys - queries, 0))
        return attend(padded, key, value, is_causal=True, scale=scale, enable_gqa=True)[:, :, keys - queries :]
    seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    seen = seen.triu(keys - queries - window) if window >= 0 else seen
    if not softcap:
        return attend(query, key, value, seen, scale=scale, enable_gqa=True)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = softcap * torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / softcap))
    return scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
