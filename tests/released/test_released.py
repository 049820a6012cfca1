"""A program written against a release keeps working."""

import json
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from crosscard import _released
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())
NEEDS_VLLM = RELEASED["needs"].keys()


def load(module):
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name in ("ray", "triton"):
            pytest.importorskip(error.name)
        raise


def by_need(places):
    return [pytest.param(each, marks=[pytest.mark.vllm] * (each.partition(":")[0] in NEEDS_VLLM)) for each in places]


@pytest.mark.parametrize("module", by_need(RELEASED["modules"]))
def test_a_module_has_its_names(module):
    assert find_spec(module)
    if names := RELEASED["modules"][module]:  # one with none may be a script
        loaded = load(module)
        assert [name for name in names if not hasattr(loaded, name)] == []


@pytest.mark.parametrize("place", by_need(RELEASED["signatures"]))
def test_the_api_takes_its_arguments(place):
    load(place.partition(":")[0])
    value, released = pkgutil.resolve_name(place), RELEASED["signatures"][place]
    if released is not None:
        today = surface.parameters(value)
        positional = [each for each in released if "POSITIONAL" in each.split()[1]]
        assert today[: len(positional)] == positional
        assert set(released) <= set(today)
        required = [each for each in today if len(each.split()) == 2 and " VAR_" not in each]
        assert set(required) <= set(released)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_flags(command):
    assert not Counter(RELEASED["commands"][command]) - Counter(surface.commands()[command])


def test_the_environment_variables_are_still_used():
    assert set(RELEASED["variables"]) <= set(surface.variables())


def test_the_entry_points_load():
    assert set(RELEASED["entry_points"]) <= set(surface.entry_points())
    assert all(callable(pkgutil.resolve_name(point.split()[-1])) for point in RELEASED["entry_points"])


def test_the_tables_hide_no_module_of_today():
    assert not _released.MODULES.keys() & surface.modules().keys()


@pytest.fixture
def moved(tmp_path, monkeypatch):
    """A package whose `old.part` became `new`, where `before` and `Thing.before` were renamed."""
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/__init__.py").touch()
    (tmp_path / "moved/new.py").write_text("same, after = 1, 2\nclass Thing:\n    after = 3\n")
    renamed = {"before": "moved.new:after"}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_released, "MODULES", {"moved.old": "moved", "moved.old.part": "moved.new"})
    monkeypatch.setattr(_released, "NAMES", {"moved.old.part": renamed, "moved.new": renamed})
    monkeypatch.setattr(_released, "MEMBERS", {"moved.new:Thing": {"before": "after"}})
    monkeypatch.setattr(_released, "_AMENDED", {"moved.new"})
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "moved"]:
        del sys.modules[name]


@pytest.mark.usefixtures("moved")
def test_an_old_path_reads_and_patches_the_code_of_today():
    old, new, names = import_module("moved.old.part"), import_module("moved.new"), {}
    exec("from moved.old.part import *", names)
    assert (names["same"], names["before"], new.before, old.Thing().before) == (1, 2, 2, 3)
    old.same, old.before = 10, 20
    assert (new.same, new.after) == (10, 20)
    assert not hasattr(old, "never") and not hasattr(new, "never")


@pytest.mark.usefixtures("moved")
def test_a_patch_through_an_old_path_is_undone():
    old, new = import_module("moved.old.part"), import_module("moved.new")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(old, "before", 20)
        with mock.patch("moved.old.part.before", 30):
            assert new.after == 30
        assert new.after == 20
    assert new.after == 2
