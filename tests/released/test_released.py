"""A program written against a release keeps working."""

import json
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from crosscard import _released
from crosscard.doctor import compare
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())
DOCTORS_FILE = Path(__file__).with_name("doctor-format-1.json")
"""What `doctor --json` of 0.1.0 printed for two mock cards with a faulty driver."""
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


def accepts(today, released):
    """Whether every call that fitted `released` fits `today`, and means the same."""

    def parse(parameters):
        words = (each.split(" ", 2) for each in parameters)
        return {kind if kind.startswith("VAR_") else name: (kind, *default) for name, kind, *default in words}

    today, released = parse(today), parse(released)
    positional = [name for name, (kind, *_) in released.items() if "POSITIONAL" in kind]
    kept = all(today.get(name, ())[: len(form)] == form for name, form in released.items())
    required = {name for name, form in today.items() if len(form) == 1 and not name.startswith("VAR_")}
    return kept and list(today)[: len(positional)] == positional and required <= released.keys()


@pytest.mark.parametrize(
    ("today", "fits"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1: None, True),
        (lambda x, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_a_broken_signature_would_be_seen(today, fits):
    assert accepts(surface.parameters(today), surface.parameters(lambda a, b=1: None)) == fits


def is_kept(place, released):
    try:
        value = pkgutil.resolve_name(place)
    except AttributeError:
        owner, _, name = place.rpartition(".")
        return released is None and name in surface.members(pkgutil.resolve_name(owner))
    if place == "crosscard.integrations.vllm.engine:CrosscardEngine":  # it hands its arguments to vLLM's class
        value = value.__base__
    if place == "crosscard.cli.run:run":  # None stands for 10 s, and for longer after a Ctrl-C
        released = [each.replace(" 10", " None") if each.startswith("stop_timeout ") else each for each in released]
    return released is None or accepts(surface.parameters(value), released)


@pytest.mark.parametrize("module", by_need(sorted({place.partition(":")[0] for place in RELEASED["signatures"]})))
def test_a_module_has_its_members_and_takes_its_arguments(module):
    load(module)
    own = {place: each for place, each in RELEASED["signatures"].items() if place.startswith(f"{module}:")}
    assert [place for place, released in own.items() if not is_kept(place, released)] == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_flags(command):
    assert not Counter(RELEASED["commands"][command]) - Counter(surface.commands()[command])


def test_the_environment_variables_are_still_used():
    assert set(RELEASED["variables"]) <= set(surface.variables())


def test_the_entry_points_load():
    assert set(RELEASED["entry_points"]) <= set(surface.entry_points())
    assert all(callable(pkgutil.resolve_name(point.split()[-1])) for point in RELEASED["entry_points"])


def test_a_released_doctors_file_opens_whole():
    assert json.loads(msgspec.json.encode(compare.load(DOCTORS_FILE))) == json.loads(DOCTORS_FILE.read_text())


def test_a_later_doctors_file_may_add_probes_and_fields(tmp_path):
    later = json.loads(DOCTORS_FILE.read_text())
    later["probes"].append(later["probes"][0] | {"name": "later", "added": 1})
    (tmp_path / "later.json").write_text(json.dumps(later))
    [difference] = compare.compare(compare.load(DOCTORS_FILE), compare.load(tmp_path / "later.json"))
    assert difference.name.startswith("later through") and difference.a is None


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
