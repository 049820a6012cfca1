"""The XPU paths, as far as they can be checked with no card: against torch's stubs and the real Level Zero loader."""

import ast
import functools
import inspect
import os
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from crosscard import UsageError
from crosscard.sync.codec.triton.launch import XE2, settings_for
from crosscard.sync.device import Device
from crosscard.sync.sender import peers
from crosscard.sync.transport import group, pinning
from tests.level_zero.hosts import HEADERS, require_headers
from tests.sync.pairs import Pair, assert_same, model, nudge


@functools.cache
def stub(file, name):
    tree = ast.parse((Path(torch.__file__).parent / "_C" / file).read_text())
    return next(node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)


def members(node):
    return {
        getattr(child, "name", None) or getattr(getattr(child, "target", None), "id", None): child
        for child in node.body
    }


def test_the_xccl_group_is_made_as_torchs_stubs_declare(monkeypatch):
    process_group, backend = (stub("_distributed_c10d.pyi", name) for name in ("ProcessGroupXCCL", "Backend"))
    options = members(process_group)["Options"]
    assert [ast.unparse(base) for base in process_group.bases + options.bases] == ["Backend", "Backend.Options"]
    constructor = members(options)["__init__"].args
    assert len(constructor.args) - len(constructor.defaults) == 1  # it needs no argument
    declared = members(process_group)["__init__"].args.args[1:]

    class Group:
        class Options:
            __slots__ = tuple(members(members(backend)["Options"]).keys() - {"__init__"})

        def __init__(self, *arguments):
            self.given = dict(zip((each.arg for each in declared), arguments, strict=True))

    monkeypatch.setattr(dist, "ProcessGroupXCCL", Group, raising=False)
    store = dist.HashStore()
    given = group.make_backend("xccl", store, 1, "127.0.0.1", timedelta(seconds=5)).given
    assert given.pop("options")._timeout > timedelta(seconds=5)
    assert given == {"store": store, "rank": 1, "size": 2}


def test_torch_exports_the_group_under_the_name_that_we_look_for(monkeypatch):
    """Runs the lines with which torch exports the class, as they would run in a build that has it."""
    tree = ast.parse(inspect.getsource(dist.distributed_c10d))
    [export] = [node for node in tree.body if isinstance(node, ast.Try) and "XCCL" in ast.unparse(node)]
    declared = stub("_distributed_c10d.pyi", "ProcessGroupXCCL").name
    built = type(declared, (), {"Options": SimpleNamespace, "__init__": lambda *_: None})
    monkeypatch.setattr(torch._C._distributed_c10d, declared, built, raising=False)
    names = {"__all__": []}
    exec(ast.unparse(export), names)
    assert "from .distributed_c10d import *" in inspect.getsource(dist)
    for name in names["__all__"]:
        monkeypatch.setattr(dist, name, names[name], raising=False)
    assert type(group.make_backend("xccl", dist.HashStore(), 0, "127.0.0.1", timedelta(seconds=5))) is built


def test_a_torch_without_xccl_says_so(monkeypatch):
    monkeypatch.delattr(dist, "ProcessGroupXCCL", raising=False)
    with pytest.raises(UsageError, match="built without xccl"):
        group.make_backend("xccl", dist.HashStore(), 0, "127.0.0.1", timedelta(seconds=5))


def test_xccls_own_code_carries_syncs_over_gloo(address, monkeypatch):
    make = group.make_backend
    monkeypatch.setattr(group, "make_backend", lambda _, *rest: make("gloo", *rest))
    monkeypatch.setattr(peers, "choose_transport", lambda *_: "xccl")
    weights, held = model(), model(seed=50)
    with Pair(address, held, delta=True) as pair:
        for mode in "dense", "delta":
            nudge(weights, 0.01)
            report = pair.sync(weights)
            assert (report.mode, report.paths) == (mode, ("xccl",))
            assert_same(weights, held)


def like_stub(name):
    """A class with the methods that torch's stub declares, each of which checks its arguments against the stub's."""
    declared = ast.parse(f"class {name}: pass")
    declared.body[0].body = [node for node in stub("__init__.pyi", name).body if isinstance(node, ast.FunctionDef)]
    names = {"overload": lambda function: function}
    exec("from __future__ import annotations\n" + ast.unparse(declared), names)
    return mock.create_autospec(names[name], instance=True)


def test_torch_xpu_takes_every_call_that_a_device_makes(monkeypatch):
    """Each method runs on `xpu`, over functions that accept only what torch's own do."""
    for module in torch.xpu, torch.accelerator:
        for name in module.__all__:
            if inspect.isfunction(inspect.unwrap(getattr(module, name))):
                monkeypatch.setattr(module, name, mock.create_autospec(inspect.unwrap(getattr(module, name))))
    properties = dict.fromkeys(members(stub("__init__.pyi", "_XpuDeviceProperties")).keys() - {None}, 1024)
    torch.xpu.get_device_properties.return_value = SimpleNamespace(**properties | {"sub_group_sizes": [16, 32]})
    torch.xpu.device_count.return_value, torch.accelerator.current_device_index.return_value = 2, 1
    torch.xpu.mem_get_info.return_value = 100, 1000
    share = mock.Mock(return_value=1.0)
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", share, raising=False)
    stats = {"allocated_bytes": {"all": {"peak": 7}}, "reserved_bytes": {"all": {"current": 20}}}
    torch.xpu.memory_stats_as_nested_dict.return_value = stats
    event, stream = like_stub("Event"), like_stub("Stream")
    monkeypatch.setattr(torch, "Event", lambda where: event)
    monkeypatch.setattr(torch, "Stream", lambda where: stream)

    device = Device("xpu")
    called = mock.Mock(wraps=device)
    called.current()
    called.wait_event(called.record_event())
    assert called.side_stream(event) is stream
    assert called.memory() == (1000, 120, 7)
    torch.xpu.memory_reserved.return_value = 20
    assert called.free_memory() == 100
    torch.xpu.mem_get_info.side_effect = RuntimeError
    assert called.memory() == (1024, 1024, 7)
    share.return_value = 0.5
    assert called.memory() == (512, 512, 7)
    assert called.location().visible == ("1024", "1024")
    assert settings_for(device.where) == XE2
    assert [call[0] for call in event.method_calls + stream.method_calls] == ["record", "wait", "wait_event"]
    methods = {name for name, value in vars(Device).items() if inspect.isfunction(value) and name[0] != "_"}
    assert methods - {call[0] for call in called.method_calls} == {"empty", "table", "host_empty"}  # plain tensors

    # torch reads its statistics under the same keys.
    monkeypatch.undo()
    monkeypatch.setattr(torch.xpu.memory, "memory_stats_as_nested_dict", lambda device: stats)
    assert (torch.xpu.max_memory_allocated(), torch.xpu.memory_reserved()) == (7, 20)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    require_headers()
    folder = tmp_path_factory.mktemp("driver")
    # The loader rejects a driver that lacks any table, so the unused ones are exported empty.
    declared = "".join(header.read_text() for header in HEADERS.glob("ze*_ddi.h"))
    getters = set(re.findall(r"^(ze\w?Get\w+ProcAddrTable)\(", declared, re.MULTILINE))
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in getters))
    sources = Path(__file__).with_name("import_driver.c"), folder / "rest.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "first.so", *sources], check=True)
    shutil.copy(folder / "first.so", folder / "second.so")
    return folder


# The loader reads its drivers once, so each case needs a process. The import itself needs nothing of torch.
IMPORT = """
import runpy, sys, types
sys.modules["torch"] = types.SimpleNamespace(Tensor=None, device=None)
ring = types.SimpleNamespace(data_ptr=lambda: 0x7F0012345000, nbytes=5 << 30)
unpin = runpy.run_path(sys.argv[1])["pin"](ring, types.SimpleNamespace(type="xpu"))
print("pinned" if unpin else "refused", flush=True)
unpin and unpin()
"""
TAKEN, RELEASED = f"import {0x7F0012345000} {5 << 30}", f"release {0x7F0012345000}"


@pytest.mark.parametrize(
    ("mode", "drivers", "lines"),
    [
        ("works", ["first"], [TAKEN, "pinned", RELEASED]),
        # With two drivers the loader wraps their handles, which an extension would not know.
        ("works", ["first", "second"], [TAKEN, TAKEN, "pinned", RELEASED, RELEASED]),
        ("refuses", ["first"], ["refused"]),
        ("absent", ["first"], ["refused"]),
        ("works", ["missing"], ["refused"]),
    ],
    ids=["one driver", "two drivers", "refused", "no extension", "no driver"],
)
def test_the_ring_is_imported_through_the_real_loader(driver, mode, drivers, lines):
    paths = ",".join(str(driver / f"{name}.so") for name in drivers)
    env = {**os.environ, "TEST_IMPORT": mode, "ZE_ENABLE_ALT_DRIVERS": paths}
    done = subprocess.run([sys.executable, "-c", IMPORT, pinning.__file__], env=env, capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.decode().splitlines()) == (0, lines), done.stderr
