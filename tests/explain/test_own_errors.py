"""Ties the signs of crosscard's own errors to the messages in its source, so that rewording one cannot go unseen."""

import ast
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import crosscard
from crosscard import errors
from crosscard.explain import explain_lines
from crosscard.explain.catalogue import CATALOGUE
from crosscard.explain.passages import flatten
from crosscard.explain.signs import own
from crosscard.integrations import patching
from crosscard.model import refusals
from crosscard.sync.format.manifest import TensorSpec
from tests.explain.lines import STEP, ids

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


@pytest.mark.parametrize(
    ("error", "words", "id", "cause"),
    [
        ("DeadlineError", "did not pause within", "sync-failed", "did not pause"),
        ("DeadlineError", "of min_servers=", "sync-failed", "Fewer servers"),
        ("PeerLostError", "of min_servers=", "sync-failed", "Fewer servers"),
        ("PeerLostError", "find no trainer", "sync-failed", "did not reach"),
        ("ProtocolError", "gave no log-probabilities", "sync-failed", "reply"),
        ("ResourceError", "out of file descriptors", "sync-failed", "files and sockets"),
        ("UsageError", "min_servers is", "bad-usage", "argument"),
        ("UsageError", "a NaN or an infinity in", "weights-not-finite", "diverged"),
        ("UsageError", "freed or shrunk", "bad-usage", "offloaded"),
        ("UsageError", "Use a release that crosscard supports", "patch-missing", "lacks"),
        ("MismatchError", "would compute another policy", "sync-policy-mismatch", "configs"),
        ("MismatchError", "does not run the trainer's policy:", "sync-policy-mismatch", "configs"),
        ("MismatchError", "and the server ties them.", "sync-policy-mismatch", "tied"),
        ("MismatchError", "The server computes with", "sync-policy-mismatch", "copy"),
        ("MismatchError", "No tensor from the trainer feeds", "sync-name-mismatch", "did not send"),
    ],
)
def test_a_message_gets_its_own_cause_rather_than_that_of_its_class(nodes, error, words, id, cause):
    texts = [text for node in nodes if isinstance(node, ast.JoinedStr) and words in (text := text_of(node))]
    assert texts
    for text in texts:
        (found,) = explain_lines([shown(ERRORS[error](text)), "RuntimeError: the trainer ended\n"])
        assert (found.id, cause in found.cause) == (id, True), text


def test_too_few_servers_is_the_cause_whatever_the_last_one_said():
    said = "Only 1 of min_servers=2 answer. Waited 9 s for the server. Check that it is running, or raise `timeout`."
    (found,) = explain_lines([shown(errors.DeadlineError(said))])
    assert "Fewer servers" in found.cause


def test_a_plugin_that_was_not_loaded_is_not_blamed_on_the_release():
    refusal = patching.refusal({"drain": f"{patching.MISSING} (crosscard's plugin was not loaded: check VLLM_PLUGINS)"})
    (found,) = explain_lines([shown(errors.UsageError(refusal))])
    assert (found.id, "VLLM_PLUGINS" in found.remedy) == ("patch-missing", True)


def test_a_warning_of_another_policy_does_not_hide_what_ended_the_run():
    warning = "The server at http://127.0.0.1:8000 has the weights, but does not run the trainer's policy: their\n"
    assert ids(warning) == ["sync-policy-mismatch"]
    assert ids(warning + STEP + shown(errors.DeadlineError("A new message."))) == ["sync-failed"]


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
