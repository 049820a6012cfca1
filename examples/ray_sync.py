"""A trainer actor keeps a server actor's weights equal to its own.

    python examples/ray_sync.py

Where the cluster has two cards, Ray masks each actor to one of them. Otherwise both use the CPU.
"""

import argparse

import ray
import torch

from crosscard.integrations.ray import Rendezvous

WIDTH = 1024


def make_model(dtype):
    device = torch.accelerator.current_accelerator(check_available=True) if ray.get_gpu_ids() else None
    layers = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU(), torch.nn.Linear(4 * WIDTH, WIDTH)
    return torch.nn.Sequential(*layers).to(device, dtype)


def bits(model):
    return torch.cat([weight.detach().bfloat16().flatten() for weight in model.parameters()]).view(torch.int16).cpu()


@ray.remote
class Trainer:
    def __init__(self, network):
        self.model = make_model(torch.float32)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.rendezvous = Rendezvous.here(network=network)
        self.sender = self.rendezvous.sender()

    def get_rendezvous(self):
        return self.rendezvous

    def step(self):
        batch = torch.randn(16, WIDTH, device=self.model[0].weight.device)
        torch.nn.functional.mse_loss(self.model(batch), batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def send(self):
        return self.sender.send(self.model)

    def bits(self):
        return bits(self.model)


@ray.remote
class Server:
    def __init__(self, rendezvous):
        self.model = make_model(torch.bfloat16)
        self.receiver = rendezvous.receiver(self.model)

    def receive(self):
        return self.receiver.receive()

    def bits(self):
        return bits(self.model)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--network", action="store_true", help="let the actors be on different nodes")
    arguments = parser.parse_args()

    ray.init()
    cards = 1 if ray.cluster_resources().get("GPU", 0) >= 2 else 0
    group = ray.util.placement_group([{"CPU": 0.5, "GPU": cards}] * 2, "PACK" if arguments.network else "STRICT_PACK")
    ray.get(group.ready(), timeout=120)
    in_group = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    options = {"num_cpus": 0.5, "num_gpus": cards, "scheduling_strategy": in_group}
    trainer = Trainer.options(**options).remote(arguments.network)
    server = Server.options(**options).remote(trainer.get_rendezvous.remote())

    for _ in range(arguments.steps):
        ray.get(trainer.step.remote(), timeout=120)
        # Start both calls before waiting for either: each returns only once the other has run.
        report, _ = ray.get([trainer.send.remote(), server.receive.remote()], timeout=120)
        print(f"version {report.version}: {report.mode}, {report.wire_bytes:,} bytes, {report.paths[0]}")

    if not torch.equal(*ray.get([trainer.bits.remote(), server.bits.remote()], timeout=120)):
        raise SystemExit("The actors' weights differ.")
    print("Both actors hold the same weights.")


if __name__ == "__main__":
    main()
