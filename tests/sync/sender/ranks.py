"""One of two FSDP2 ranks. It sends its model in several ways, and prints what each `send` returned or raised."""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from crosscard import Sender
from crosscard.sync.codec.recipe import Recipe, Term
from crosscard.sync.sender.derived import Recipes


def build(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(301, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 301, bias=False)
    module = torch.nn.Sequential(*layers)
    module[2].weight = module[0].weight
    module.register_buffer("steps", torch.tensor(seed))  # never sharded, and first in the state dict
    return module


def derived(module):
    """The model, with the square of one weight added to it."""
    recipes = {name: Recipe(each, frozen=True) for name, each in module.state_dict().items()}
    square = Term(module[1].weight, module[1].weight, 0.3)
    return Recipes(recipes | {"1.weight": Recipe(module[1].weight, (square,), True), "2.weight": recipes["0.weight"]})


def main(rank, rendezvous, address):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", rendezvous, timedelta(seconds=100), world_size=2, rank=int(rank))
    module, mesh = build(seed=1), init_device_mesh("cpu", (2,))
    fully_shard(module[1], mesh=mesh)
    fully_shard(module, mesh=mesh)

    def stream(fail_at=None):
        for name, tensor in module.state_dict().items():
            if name == fail_at:
                raise KeyError("the trainer's own fault")
            yield name, tensor

    @torch.no_grad()
    def step():
        module[1].bias.add_(1)

    def send(label, sender, weights):
        try:
            report = sender.send(weights)
            outcome = {"version": report.version, "mode": report.mode, "dense_bytes": report.dense_bytes}
        except Exception as error:
            outcome = {"kind": type(error).__name__, "text": str(error)}
        print(json.dumps({label: outcome}), flush=True)

    with Sender(f"{address}-unused", timeout=0.1) as sender:
        send("no receiver", sender, module)
        freed = module[1].bias.detach().clone()
        freed.to_local().untyped_storage().resize_(0)
        send("offloaded", sender, {"bias": freed})
    with Sender(address, delta=True) as sender:
        send("first", sender, module)
        step()
        send("second", sender, module)
        step()
        send("stream", sender, stream())
        send("failing stream", sender, stream(fail_at="1.bias"))
        send("misfit", sender, {**module.state_dict(), "extra": torch.ones(1)})
        step()
        send("last", sender, module)
        send("derived", sender, derived(module))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
