"""Sends the adapter of an FSDP2 model from every rank, and of a DDP one from the first. Run by torchrun as `MODEL`."""

import sys

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import crosscard
from tests.lora.adapters import adapted, step

torch.distributed.init_process_group("gloo")
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))


def sharded(**settings):
    model = adapted(sys.argv[1], **settings)
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    return fully_shard(model, mesh=mesh)


with crosscard.VLLMSync(check="raise") as sync:
    with pytest.raises(crosscard.MismatchError, match="max-lora-rank"):  # on every rank, or the next sync would hang
        sync.send(sharded(r=16))
    model = sharded()
    for version in 1, 2:
        assert sync.check(step(model)) > 1e-2
        report = sync.send(model, version=version)
        assert report.version == version
        assert report.dense_bytes == sum(4 * each.numel() for each in model.parameters() if each.requires_grad)
        assert sync.check(model) < 1e-4
    if torch.distributed.get_rank() == 1:  # whose change the first must learn of
        model.get_base_model().model.norm.weight.to_local().data.mul_(1.5)
    assert sync.send(model).repaired == ("model.norm.weight",)
    assert sync.check(model) < 1e-4
wrapped = torch.nn.parallel.DistributedDataParallel(adapted(sys.argv[1], seed=1))
if torch.distributed.get_rank() == 0:
    with crosscard.VLLMSync(check="raise", lora="adapter") as sync:
        assert sync.send(wrapped).repaired == ("model.norm.weight",)
        assert sync.send(wrapped).dense_bytes == report.dense_bytes
        assert sync.check(wrapped) < 1e-4
torch.distributed.barrier()
torch.distributed.destroy_process_group()
