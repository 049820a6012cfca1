"""crosscard's own errors carry their finding, wherever their text goes."""

import pickle
import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import crosscard
from crosscard import errors
from crosscard.explain import explain_lines
from crosscard.explain.catalogue import CATALOGUE
from crosscard.link.messages import Failure
from crosscard.model import refusals
from crosscard.sync.format.manifest import TensorSpec
from tests.explain.lines import LOST, STEP, ids

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type)]


def shown(error):
    return "".join(traceback.format_exception(error))


def test_each_finding_that_the_source_raises_is_in_the_catalogue():
    source = "".join(path.read_text() for path in Path(crosscard.__file__).parent.rglob("*.py"))
    raised = set(re.findall(r'(?:finding ?= ?|\btag\()"(.*?)"', source))
    assert "sync-name-mismatch" in raised
    assert raised <= CATALOGUE.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_a_class_has_a_finding_that_its_text_alone_shows(kind):
    error = kind("A new message.")
    assert [error.finding] == ids(str(error)) == ids(shown(error))
    assert error.finding == ("bad-usage" if kind is errors.UsageError else "sync-failed")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "relay",
    [
        lambda error: error,
        lambda error: pickle.loads(pickle.dumps(error)),
        lambda error: type(error)(*error.args),
        lambda error: Failure.of(error).error("The receiver"),
        lambda error: errors.PeerLostError(f"The server failed: {RuntimeError(f'Worker: {error}')} Try again."),
    ],
    ids=["raised", "pickled", "copied", "sent", "quoted"],
)
def test_a_finding_survives_a_relay(kind, relay):
    error = relay(kind("A message.", finding="weights-not-finite"))
    assert [error.finding] == ids(shown(error)) == ["weights-not-finite"]
    assert str(error).count("weights-not-finite") == 1


def test_a_logged_refusal_that_the_run_got_past_is_no_finding():
    assert ids(f"Refused a connection: {errors.ProtocolError('It has another token.')}\n" + STEP) == []


def test_a_failed_sync_gives_way_to_its_cause():
    assert ids(shown(errors.PeerLostError("The receiver died.")) + LOST) == ["device-lost"]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"a": torch.ones(3), "b": torch.ones(2)}, "sync-shape-mismatch"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "sync-name-mismatch"),
        ({"a": torch.ones(2)}, "sync-name-mismatch"),
    ],
)
def test_a_real_mismatch_is_explained_on_both_sides(tmp_path, sent, expected):
    address, held = str(tmp_path / "s"), {"a": torch.zeros(2), "b": torch.zeros(2)}
    with (
        ThreadPoolExecutor() as pool,
        crosscard.Sender(address, timeout=30) as sender,
        crosscard.Receiver(address, held, timeout=30) as receiver,
    ):
        sides = [pool.submit(sender.send, sent), pool.submit(receiver.receive)]
        assert [ids(shown(side.exception(60))) for side in sides] == [[expected]] * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [("weight", "sync-shape-mismatch"), ("v_head.weight", "sync-name-mismatch"), ("module.bias", "sync-name-mismatch")],
)
def test_a_loaders_refusal_is_explained(name, expected):
    def load(param):
        raise AssertionError

    model = torch.nn.Linear(2, 2)
    with pytest.raises((KeyError, AssertionError)) as caught:
        load(dict(model.named_parameters())[name])
    refusal = refusals.cannot_load(model, TensorSpec(name, torch.float32, (3, 2)), caught.value)
    assert ids(shown(refusal)) == ids(f"crosscard sync failed: {refusal}") == [expected]


def test_a_real_deadline_is_explained(tmp_path):
    with crosscard.Sender(str(tmp_path / "s"), timeout=0.05) as sender, pytest.raises(errors.DeadlineError) as caught:
        sender.send({"a": torch.ones(2)})
    (found,) = explain_lines([shown(caught.value)])
    assert (found.id, "deadline" in found.cause) == ("sync-failed", True)
