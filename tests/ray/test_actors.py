"""Real actors on two Ray nodes on loopback. The GPUs are only counted, and Ray still sets each actor's mask."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from crosscard import UsageError
from crosscard.integrations.ray import Rendezvous

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_sync.py"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the cloud metadata addresses where it runs, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "off")  # Ray would report that the stats are off.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On Linux too, this keeps Ray on loopback.
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            small = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
            cluster.add_node(num_gpus=2, resources={"first": 9}, **small)
            cluster.add_node(resources={"second": 9}, **small)
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init()
            assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def actor(ray):
    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self):
            import torch

            import crosscard.sync.receiver  # noqa: F401 (now, as a sender waits only seconds for a replacement)

            self.weights = {"w": torch.randn(1 << 16)}

        def listen(self, network, **options):
            rendezvous = Rendezvous.here(network=network)
            self.sender = rendezvous.sender(**options)
            return rendezvous

        def send(self):
            self.weights["w"][::100] += 1
            return self.sender.send(self.weights)

        def receive(self, rendezvous):
            self.receiver = getattr(self, "receiver", None) or rendezvous.receiver(self.weights)
            return self.receiver.receive()

        def state(self):
            mask = os.environ.get("ZE_AFFINITY_MASK") or os.environ.get("CUDA_VISIBLE_DEVICES")
            return self.weights["w"].numpy().tobytes(), mask

    return lambda node, **options: Actor.options(resources={node: 1}, **options).remote()


def sync(ray, trainer, server, rendezvous):
    report, _ = ray.get([trainer.send.remote(), server.receive.remote(rendezvous)], timeout=120)
    (ours, our_mask), (theirs, their_mask) = ray.get([trainer.state.remote(), server.state.remote()], timeout=120)
    assert ours == theirs
    return report, {our_mask, their_mask}


def test_masked_actors_share_memory_and_a_new_server_catches_up(ray, actor):
    trainer, server = actor("first", num_gpus=1), actor("first", num_gpus=1)
    rendezvous = ray.get(trainer.listen.remote(False, delta=True), timeout=120)
    assert rendezvous.token not in repr(rendezvous)
    sync(ray, trainer, server, rendezvous)
    report, masks = sync(ray, trainer, server, rendezvous)
    assert masks == {"0", "1"}
    assert report.mode == "delta"
    assert report.paths[0].startswith("shm")

    ray.kill(server)
    server = actor("first", num_gpus=1)
    ray.get(server.state.remote(), timeout=120)
    report, _ = sync(ray, trainer, server, rendezvous)
    assert report.mode == "dense"


def test_another_node_needs_a_network_rendezvous(ray, actor):
    trainer, server = actor("first"), actor("second")
    with pytest.raises(UsageError, match="network=True"):
        ray.get(server.receive.remote(trainer.listen.remote(False)), timeout=120)
    # Both nodes are on this host, where `auto` would take shared memory.
    report, _ = sync(ray, trainer, server, trainer.listen.remote(True, transport="tls"))
    assert report.paths[0].startswith("tls")


def test_example(ray):
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "version 4:" in result.stdout
    assert "Both actors hold the same weights." in result.stdout
