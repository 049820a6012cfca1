"""The table of patches, and what happens when a target has moved. Small modules stand in for vLLM's."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from crosscard import UsageError
from crosscard.integrations import patching
from crosscard.integrations.patching import Patch, after_import
from tests.integrations.rows import every_patch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def row(tmp_path, monkeypatch):
    """Applies the one patch `guard`, beside an `upstream` module that has not been imported."""
    (tmp_path / "upstream.py").write_text("class Engine:\n    def resume(self, how='stock'): return how")
    (tmp_path / "broken.py").write_text("import not_installed_anywhere")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CROSSCARD_ALLOW_MISSING_PATCHES", raising=False)
    monkeypatch.setattr(patching, "PATCHES", {})

    def row(modules=("upstream",), if_missing="refuse", change=lambda module: None, **options):
        patch = Patch("guard", "vllm", modules, "It guards.", "1 to 2", if_missing, **options)
        patch.wraps("Engine.resume")(lambda resume, engine, *args: f"{resume(*args)} patched")
        patch.changes(change)
        patch.apply()
        return patch

    yield row
    import_module("upstream")  # so that no hook is left waiting
    del sys.modules["upstream"]


def refusal():
    return patching.refusal(patching.settled("vllm"))


def test_a_patch_is_applied_once_wherever_this_release_keeps_its_target(row):
    row(modules=("gone.upstream", "upstream")).apply()
    assert "upstream" not in sys.modules
    assert patching.settled("vllm") == {"guard": "applied"}
    assert sys.modules["upstream"].Engine().resume("given") == "given patched"
    assert refusal() is None


@pytest.mark.parametrize(
    ("moved", "cause"),
    [
        ({"needs": ("Engine.renamed",)}, "renamed"),
        ({"modules": ("gone.upstream",)}, "no module gone.upstream"),
        ({"modules": ("broken",)}, "not_installed_anywhere"),
    ],
)
def test_a_moved_target_refuses_the_sync_by_name(row, moved, cause, monkeypatch):
    row(**moved)
    assert all(part in refusal() for part in ("'guard'", cause, "It guards.", "1 to 2", "MISSING_PATCHES=guard"))
    assert import_module("upstream").Engine().resume() == "stock"
    monkeypatch.setenv("CROSSCARD_ALLOW_MISSING_PATCHES", "other, guard")
    assert refusal() is None


def test_a_patch_that_raises_is_missing_and_the_import_succeeds(row):
    row(change=lambda module: module.absent)
    import_module("upstream")
    assert "absent" in refusal()
    assert UsageError(refusal()).finding == "patch-missing"


def test_a_release_that_does_without_a_patch_is_not_refused(row):
    row(needs=("Engine.renamed",), unless=lambda module: True)
    assert patching.settled("vllm") == {"guard": "not needed"}


def test_a_patch_that_nothing_rests_on_is_only_reported(row):
    row(needs=("Engine.renamed",), if_missing="report")
    assert patching.settled("vllm")["guard"].startswith("missing") and refusal() is None


def test_a_missing_patch_of_placement_stops_the_import(row):
    row(needs=("Engine.renamed",), if_missing="stop")
    with pytest.raises(UsageError, match="'guard'"):
        import_module("upstream")


@pytest.mark.parametrize(
    ("processes", "state"),
    [
        ([patching.WAITING, "applied"], "applied"),
        (["applied", "missing (why)", patching.WAITING], "missing (why)"),
        (["not needed", "applied"], "applied"),
        ([patching.WAITING, patching.WAITING], "missing (no module upstream)"),
    ],
)
def test_each_process_answers_for_the_patches_that_it_has_met(row, processes, state):
    row()
    assert patching.across({"guard": each} for each in processes) == {"guard": state}


@pytest.mark.parametrize("patch", every_patch().values(), ids=lambda patch: patch.name)
def test_the_manual_lists_each_patch(patch):
    line = f"| `{patch.name}` | {patch.reason} | {patch.versions} | {patch.if_missing} |"
    assert line in (ROOT / "docs/internals/patches.md").read_text()


def test_patches_wait_for_the_import_and_stack(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("patches = []")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("first", "second"):
        after_import("late_module", lambda module, name=name: module.patches.append(name))
    assert "late_module" not in sys.modules

    import late_module

    after_import("late_module", lambda module: module.patches.append("third"))
    assert late_module.patches == ["first", "second", "third"]
    del sys.modules["late_module"]
