"""A server that joins late, when the trainer has less than a whole snapshot."""

import torch

from crosscard.sync.format.image import BLOCK
from crosscard.sync.sender.snapshot import SnapshotPolicy
from tests.serving.servers import NAMES, version
from tests.serving.test_client import connect, traced_once  # noqa: F401
from tests.sync.adapted import Adapted
from tests.sync.pairs import assert_same


def test_it_catches_up_from_the_kept_adapter_after_the_trainer_has_moved_on(connect, monkeypatch):  # noqa: F811
    matrices = {name: torch.nn.Parameter(torch.zeros(256, 256, dtype=torch.bfloat16)) for name in ("q", "k", "trained")}
    monkeypatch.setattr("tests.serving.servers.Model.__init__", lambda self: fill(self, matrices))
    weights = Adapted(shapes=dict.fromkeys(matrices, (256, 256)), ranks={"q": 4})
    sync, _ = connect("one", check=None)
    sync.send(weights)
    sync.add_server("two")
    handle, expected = sync.send_async(weights.step()), weights.expected()
    weights.step(every=1)
    report = handle.result(30)
    assert (report.mode, report.caught_up, report.repaired) == ("delta", ("http://two",), ())
    for server in sync.servers:
        assert_same(expected, dict(server.model))


def fill(model, parameters):
    torch.nn.ParameterDict.__init__(model, {name: each.clone() for name, each in parameters.items()})


def test_a_part_of_a_snapshot_cannot_catch_it_up_so_all_get_a_dense_version(connect, monkeypatch):  # noqa: F811
    monkeypatch.setattr(SnapshotPolicy, "_spare", lambda self: (8 * len(NAMES) * BLOCK, 0))
    sync, _ = connect("one")
    sync._options["delta"] = "auto"
    assert [sync.send(version(number)).mode for number in range(2)] == ["dense", "delta"]
    sync.add_server("two")
    report = sync.send(version(2))
    assert (report.mode, report.caught_up) == ("dense", ())
    assert all(server.holds(2) for server in sync.servers)
    assert sync.send(version(3)).mode == "delta"
