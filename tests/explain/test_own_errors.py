"""Ties the signs of crosscard's own errors to the messages in its source, so that rewording one cannot go unseen."""

import ast
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import crosscard
from crosscard import errors
from crosscard.doctor.catalogue import CATALOGUE
from crosscard.doctor.explain import explain_lines
from crosscard.doctor.explain.passages import flatten
from crosscard.doctor.explain.signs import own
from crosscard.serving import refusals
from crosscard.sync.format.manifest import TensorSpec
from tests.explain.lines import ids

ERRORS = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
SOURCE = Path(crosscard.__file__).parent


def text_of(node):
    """A string as it is printed, with "xccl" for each value."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(text_of, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "xccl"


@pytest.fixture(scope="module")
def nodes():
    files = [path for path in SOURCE.rglob("*.py") if SOURCE / "doctor" not in path.parents]
    return [node for path in files for node in ast.walk(ast.parse(path.read_text()))]


def shown(error):
    return "".join(traceback.format_exception(error))


def test_each_sign_is_in_a_real_message(nodes):
    texts = b"\0".join(flatten(text_of(node)) for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant))
    assert [sign.phrase for sign in own.BY_TEXT if not sign.pattern.search(texts)] == []


def test_each_error_that_is_raised_gives_one_finding(nodes):
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ERRORS]
    raised = [ERRORS[call.func.id](text_of(call.args[0])) for call in calls if call.args]
    assert len(raised) > 100
    assert [error for error in raised if len(ids(shown(error))) != 1] == []


@pytest.mark.parametrize("name", ERRORS)
def test_each_class_has_its_own_cause(name):
    (found,) = explain_lines([shown(ERRORS[name]("A new message."))])
    assert found.id == ("bad-usage" if name == "UsageError" else "sync-failed")
    assert found.id == "bad-usage" or found.cause != CATALOGUE[found.id].cause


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


def test_a_subclass_defined_elsewhere_is_known(nodes):
    classes = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name not in ERRORS]
    names = [node.name for node in classes if any(getattr(base, "id", "") in ERRORS for base in node.bases)]
    assert names
    assert [name for name in names if ids(f"crosscard.a.module.{name}: A new message.") != ["sync-failed"]] == []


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
    for text in (shown(caught.value), f"crosscard: {caught.value}"):
        (found,) = explain_lines([text])
        assert (found.id, "deadline" in found.cause) == ("sync-failed", True)
