"""The Triton codec through Intel's Triton back end and graphics compiler, and on Intel's CPU runtime."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.intel import hosts, stack

pytestmark = [pytest.mark.intel_stack, pytest.mark.timeout(1500)]

CARDS = {"bmg": "b60", "dg2": "a770", "pvc": "pvc"}


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=stack.triton_env(), cwd=stack.ROOT, capture_output=True, text=True, timeout=1400)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By target, the folder of its machine code and its variants, each of which has agreed with the reference."""
    stack.sid(), stack.triton_env()  # A skip has to come from this thread.
    folders = {target: tmp_path_factory.mktemp(target) for target in CARDS}

    def build(target):
        lines = run("-m", "tests.intel.variants", target, folders[target], *["--all"] * stack.WIDE).splitlines()
        return folders[target], list(map(json.loads, lines))

    with ThreadPoolExecutor(len(CARDS)) as pool:
        return dict(zip(CARDS, pool.map(build, CARDS), strict=True))


@pytest.mark.parametrize("target", CARDS)
def test_no_variant_for_16_bit_weights_spills(built, target):
    print(*built[target][1], sep="\n")
    variants = [each for each in built[target][1] if each.get("UNIT") != "1"]
    # One aligned run, and up to three dims with offsets of 32 bits and of 64.
    counts = Counter(each["kernel"] for each in variants)
    casting = {"gather": 5, "encode": 5, "look_up": 6 if stack.WIDE else 4}
    assert counts == casting | {"write_dense": 9, "measure": 9, "write_delta": 8, "add_products": 2}
    assert [each for each in variants if each["spill"]] == []


@pytest.mark.parametrize("target", CARDS)
def test_the_driver_loads_every_variant_at_its_group_size(built, target):
    folder, variants = built[target]
    done = hosts.python("-m", "tests.intel.load", folder, env=hosts.host(CARDS[target]))
    assert done.returncode == 0, done.stderr
    loaded = {name: (each["group_sizes"], bool(each["spill"])) for name, each in json.loads(done.stdout).items()}
    assert len(loaded) == len(variants) > 0
    assert loaded == {each["binary"]: ([each["threads"]], bool(each["spill"])) for each in variants}


def test_a_spill_would_be_seen(tmp_path):
    script = f"""
from tests.intel import cpu_runtime, variants as v
cpu_runtime.launch.XE2 = cpu_runtime.launch.CUDA
cpu_runtime.install("bmg")
v.sync(v.torch.bfloat16, "encoder")
[kernel] = v.kernels.encode.device_caches[0][0].values()
print(v.build(kernel, "bmg", v.Path({str(tmp_path / "encode.bin")!r}))["spill"])
"""
    stack.sid()
    assert int(run("-c", script)) > 0


if stack.WIDE:

    @pytest.mark.parametrize("target", CARDS)
    def test_the_codecs_own_tests_on_the_cpu_runtime(target):
        script = f"import pytest, tests.intel.cpu_runtime as r; r.install({target!r}); raise SystemExit(pytest.main())"
        run("-c", script, "-q", "-p", "no:cacheprovider", "tests/sync/codec/interpreted.py")
