"""What the benchmark adds to the server's worker: the gloo baseline's receiver, and a check of the live weights."""

import functools
import math
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore, ProcessGroupGloo

from crosscard.bench.vllm.model import groups_for, parameter_name
from crosscard.bench.weights import Pattern

_pattern = functools.cache(Pattern)


def join_gloo(store: str, rank: int, timeout: float) -> Any:
    """A group of the trainer (rank 0) and the worker, apart from vLLM's own."""
    return ProcessGroupGloo(FileStore(store, 2), rank, 2, timedelta(seconds=timeout))


def sum_of_bits(tensors: Iterable[torch.Tensor]) -> int:
    """It is the same however the values are packed, and whatever zeros pad them."""
    return int(torch.stack([tensor.view(torch.int16).sum() for tensor in tensors]).sum())


class BenchWorker:
    """vLLM mixes this into its worker's class. Arguments arrive as text."""

    def bench_join(self: Any, store: str, timeout: str) -> None:
        self._bench_group = join_gloo(store, 1, float(timeout))

    def bench_receive(self: Any, nbytes: str) -> None:
        device = torch.device(self.model_runner.device)
        carrier = "cpu" if device.type == "xpu" else device  # gloo takes CPU and CUDA tensors only

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for group in groups_for(float(nbytes)):
                for name, shape in group.items():
                    tensor = torch.empty(shape, dtype=torch.bfloat16, device=carrier)
                    self._bench_group.broadcast(tensor, 0).wait()
                    yield name, tensor

        self.get_model().load_weights(tensors())
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    def bench_adapter(self: Any) -> dict[str, Any]:
        """The sum of the live weights of the adapter that was last used, and their dtype."""
        manager = self.model_runner.lora_manager._adapter_manager
        slot = manager.lora_index_to_id.index(list(manager._active_adapters.order)[-1])
        layers = (layer for layer in manager.modules.values() if isinstance(layer.lora_a_stacked, tuple))
        stacks = [stack[slot] for layer in layers for stack in (*layer.lora_a_stacked, *layer.lora_b_stacked)]
        return {"sum": sum_of_bits(stacks), "dtype": str(stacks[0].dtype).removeprefix("torch.")}

    def bench_holds(self: Any, nbytes: str, share: str, version: str) -> dict[str, bool]:
        """Whether the live weights are that version, bit for bit. Any that vLLM has repacked are passed over."""
        device, live = torch.device(self.model_runner.device), dict(self.get_model().named_parameters())
        pattern = _pattern(device)
        pattern.choose_share(float(share))

        def tensors() -> Iterator[torch.Tensor]:
            for group in groups_for(float(nbytes)):
                held, size = live[parameter_name(group)].data, sum(map(math.prod, group.values()))
                yield held.contiguous() if held.numel() == size else torch.empty(size, dtype=held.dtype, device="meta")

        dtype = self.model_config.dtype  # float16 on an Arc A770
        pieces = pattern.pieces(tensors(), int(version))
        cast = ((held, bits.view(torch.bfloat16).to(dtype).view(torch.int16)) for held, bits in pieces)
        return {"equal": all(held.is_meta or torch.equal(held, expected) for held, expected in cast)}
