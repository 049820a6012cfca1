"""The table of patches, and what happens when a target has moved. Small modules stand in for vLLM's."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from crosscard import UsageError
from crosscard.integrations import patch_table, patching
from crosscard.integrations.patch_table import Patch
from crosscard.integrations.patching import after_import

ROOT = Path(__file__).parents[2]


@pytest.fixture
def row(tmp_path, monkeypatch):
    """Makes a table of the one patch `guard`, beside an `upstream` module that has not been imported."""
    (tmp_path / "upstream.py").write_text("class Engine:\n    resume = 'stock'")
    (tmp_path / "broken.py").write_text("import not_installed_anywhere")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CROSSCARD_ALLOW_MISSING_PATCHES", raising=False)
    for name in ("PATCHES", "_states", "_unless"):
        monkeypatch.setattr(patching, name, {})

    def row(target="Engine.resume", modules=("upstream",), if_missing="refuse"):
        patching.PATCHES["guard"] = Patch("vllm", modules, (target,), "It guards.", "1 to 2", if_missing)

    yield row
    import_module("upstream")  # so that no hook is left waiting
    del sys.modules["upstream"]


def change(module):
    module.Engine.resume += " patched"


def test_a_patch_is_applied_once_wherever_this_release_keeps_its_target(row):
    row(modules=("gone.upstream", "upstream"))
    patching.apply("guard", change)
    patching.apply("guard", change)
    assert "upstream" not in sys.modules
    assert patching.states("vllm") == {"guard": "applied"}
    assert sys.modules["upstream"].Engine.resume == "stock patched"
    assert patching.refusal(patching.states("vllm")) is None


@pytest.mark.parametrize(
    ("moved", "cause"),
    [
        ({"target": "Engine.renamed"}, "renamed"),
        ({"modules": ("gone.upstream",)}, "no module gone.upstream"),
        ({"modules": ("broken",)}, "not_installed_anywhere"),
    ],
)
def test_a_moved_target_refuses_the_sync_by_name(row, moved, cause, monkeypatch):
    row(**moved)
    patching.apply("guard", change)
    refusal = patching.refusal(patching.states("vllm"))
    assert all(part in refusal for part in ("'guard'", cause, "It guards.", "1 to 2", "MISSING_PATCHES=guard"))
    assert import_module("upstream").Engine.resume == "stock"
    monkeypatch.setenv("CROSSCARD_ALLOW_MISSING_PATCHES", "other, guard")
    assert patching.refusal(patching.states("vllm")) is None


def test_a_patch_that_raises_is_missing_and_the_import_succeeds(row):
    row()
    patching.apply("guard", lambda module: module.absent)
    import_module("upstream")
    assert "absent" in patching.refusal(patching.states("vllm"))


def test_a_plugin_that_was_never_loaded_refuses_the_sync(row):
    row()
    assert "VLLM_PLUGINS" in patching.refusal(patching.states("vllm"))


def test_a_release_that_does_without_a_patch_is_not_refused(row):
    row(target="Engine.renamed")
    patching.apply("guard", change, unless=lambda: True)
    import_module("upstream")
    assert patching.states("vllm") == {"guard": "not needed"}


def test_a_patch_that_nothing_rests_on_is_only_reported(row):
    row(target="Engine.renamed", if_missing="report")
    patching.apply_now("guard", change)
    states = patching.states("vllm")
    assert states["guard"].startswith("missing") and patching.refusal(states) is None


def test_a_missing_patch_of_placement_stops_the_import(row):
    row(target="Engine.renamed", if_missing="stop")
    patching.apply("guard", change)
    with pytest.raises(UsageError, match="'guard'"):
        import_module("upstream")


@pytest.mark.parametrize(("name", "patch"), patch_table.PATCHES.items())
def test_the_manual_lists_each_patch(name, patch):
    line = f"| `{name}` | {patch.reason} | {patch.versions} | {patch.if_missing} |"
    assert line in (ROOT / f"docs/{patch.package}.md").read_text()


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
