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
from crosscard.model.coded import SCALE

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
        """Whether the live weights are that version, bit for bit. Any that vLLM has packed away are passed over."""
        from crosscard.integrations.vllm.loaders import loader_for

        model, device = self.get_model(), torch.device(self.model_runner.device)
        live, pattern, first = dict(model.named_parameters()), _pattern(device), 0
        pattern.choose_share(float(share))
        for group in groups_for(float(nbytes)):
            name, size = parameter_name(group), sum(map(math.prod, group.values()))
            held, values = live[name].data, torch.empty(size, dtype=torch.bfloat16, device=device)
            for place, bits in pattern.pieces([values], int(version), first):
                place.copy_(bits)
            first, values = first + size, values.to(self.model_config.dtype)
            pairs = [(held, values)] if held.numel() == size else []
            if pairs and held.element_size() == 1:
                quantiser: Any = loader_for(model, self.vllm_config, device)
                codes, scale = quantiser.quantise(values.view(-1, next(iter(group.values()))[1]))
                pairs = [(held.as_strided((size,), (1,)), codes), (live[name + SCALE].data, scale)]
            if not all(torch.equal(*(each.flatten().view(torch.uint8) for each in pair)) for pair in pairs):
                return {"equal": False}
        return {"equal": True}
