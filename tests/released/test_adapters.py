"""Released calls that reach today's code through more than a new name."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pkgutil import resolve_name
from unittest import mock

import torch

from crosscard import Receiver, Sender
from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.control import messages
from crosscard.sync.device import Device
from crosscard.sync.sender.publisher import Publisher


def released(place):
    return resolve_name(f"crosscard.sync.{place}")


def test_a_message_is_built_with_its_released_fields():
    admit, hello = released("messages:Admit"), released("messages:Hello")
    location = Device(torch.device("cpu")).seat()
    assert admit(mac=b"m", door="d") == messages.Admit(b"m", "d")
    assert hello(seat=location, replica=None, manifest=None).seat == location
    assert isinstance(messages.Admit(b"m", "d"), admit) and not isinstance(messages.Admit(b"m", "d"), hello)


def test_an_event_is_taken_as_mark():
    event = mock.Mock(query=lambda: False)
    assert not released("device:reached")(mark=event)
    Device(torch.device("cpu")).follow(mark=event)
    event.wait.assert_called_once()


def test_a_job_takes_and_gives_its_snapshot():
    job, data = released("codec.base:Job"), torch.zeros(8, dtype=torch.uint8)
    for made in job(data, True), job(snapshot=data, compare=True), job(compare=True)._replace(snapshot=data):
        assert isinstance(made, job) and isinstance(made.baseline, Snapshot) and made.compare
        assert made.snapshot.data_ptr() == data.data_ptr()
    assert job().snapshot is None


def test_a_peer_takes_and_gives_its_group():
    peer = released("outlet:Peer")
    local = peer("channel", "hello", None, "shm", 1.0, None, None, False, set(), True, "sums")
    assert (local.group, local.slow, local.ready, local.sums, local.room) == (None, False, True, "sums", 0)
    group = released("transports.collective:Group")(
        "gloo", mock.Mock(**{"waiter.timeout": 1}), Device(torch.device("cpu"))
    )
    remote = peer("channel", "hello", group=group, path="gloo", speed=1.0)
    assert remote.group is group and remote.slow


def test_publish_delivers_a_version(tmp_path, monkeypatch):
    import_module("crosscard.sync.publisher")
    capture = Publisher.capture

    def publish(self, source, entries, peers, *_):
        """Stands where the sender calls the first half, and hands it the report as the second."""
        self.capture = capture.__get__(self)
        report = self.publish(version=1, source=source, entries=entries, peers=peers)
        self.verify = lambda *_: report
        return mock.Mock(behind=[])

    monkeypatch.setattr(Publisher, "capture", publish)
    address, sent, held = tmp_path / "s", {"w": torch.arange(9.0)}, {"w": torch.zeros(9)}
    with (
        Sender(address, timeout=30) as sender,
        Receiver(address, held, timeout=30) as receiver,
        ThreadPoolExecutor() as pool,
    ):
        received = pool.submit(receiver.receive)
        assert sender.send(sent).verified == "weights"
        received.result(30)
    assert torch.equal(held["w"], sent["w"])


def test_todays_paths_load_no_adapter():
    code = """
import sys, crosscard
crosscard.Sender, crosscard.Receiver
assert not {"crosscard._released.sync_adapters", "crosscard._released.messages"} & sys.modules.keys()
assert not hasattr(sys.modules["crosscard.sync.sender.outlet"].Outlet.wait, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
