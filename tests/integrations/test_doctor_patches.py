"""What the doctor says of the patches."""

import os
import sys

import pytest

from crosscard.doctor.patches import check_patches
from tests.integrations.rows import every_patch


def check(versions, **changes):
    return check_patches(versions, sys.executable, os.environ | changes, lambda _: None)


def test_nothing_is_tried_without_the_packages():
    assert check({"crosscard": "0.1.0"}) == ([], [])
    assert check({"vllm": "0.31.0"}) == (
        ["This Python has vllm and no crosscard, so crosscard's patches were not tried."],
        [],
    )


def test_a_trl_that_is_too_old_is_a_note(tmp_path):
    (tmp_path / "trl.py").write_text("__version__ = '1.2.0'")
    (note,), findings = check({"crosscard": "0.1.0", "trl": "1.2.0"}, PYTHONPATH=str(tmp_path))
    assert "needs TRL 1.11 or later" in note and not findings


@pytest.mark.vllm
def test_the_real_packages_take_their_patches_but_one_whose_target_has_moved(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import wrapt\n"
        "wrapt.register_post_import_hook(lambda m: delattr(m, 'PauseState'), 'vllm.v1.core.sched.scheduler')"
    )
    notes, (found,) = check({"crosscard": "0.1.0", "vllm": "1", "trl": "2"}, PYTHONPATH=str(tmp_path))
    of_vllm, of_trl = (set(note.partition(": ")[2].rstrip(".").split(", ")) for note in notes)
    assert of_vllm == {
        *("commit", "resume-guard", "routes", "rpc-guard", "sleep", "loaded", "backend-calls"),
        *("adapter-name", "adapter-policy", "adapter-slot", "probe-alone", "stamp-steps", "stamp-replies"),
    }
    assert of_trl == {name for name, patch in every_patch().items() if patch.package == "trl"}
    (evidence,) = found.evidence
    assert found.id == "patch-missing" and "'drain'" in evidence and "PauseState" in evidence
