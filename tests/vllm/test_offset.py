import subprocess
import sys

import pytest

from tests.vllm.xpu_host import placed, start_workers, vllm_release

OFFSET = "VLLM_XPU_DEVICE_OFFSET"
real_vllm = pytest.mark.vllm


def needs_release(*release):
    if vllm_release() < release:
        pytest.skip(f"needs vLLM {release}")


@real_vllm
@pytest.mark.parametrize("env", [{}, {OFFSET: "0"}, {OFFSET: ""}])
def test_unset_or_zero_changes_nothing(env):
    assert start_workers(env) == [placed(0)]


@real_vllm
def test_every_use_of_the_card_agrees():
    assert start_workers({OFFSET: "1"}, cards=2) == [placed(1)]


@real_vllm
def test_tensor_parallel_workers_follow_the_offset_and_one_still_logs():
    workers = start_workers({OFFSET: "2"}, tensor_parallel_size=2)
    assert workers == [placed(2, first=True), placed(3, first=False)]


@real_vllm
def test_data_parallel_shards_follow_the_offset():
    needs_release(0, 22)
    workers = start_workers({OFFSET: "1"}, cards=5, tensor_parallel_size=2, data_parallel_size=2)
    assert workers == [placed(1), placed(2), placed(3), placed(4)]


@real_vllm
def test_the_offset_counts_within_the_users_mask():
    assert start_workers({OFFSET: "1", "ZE_AFFINITY_MASK": "2,3"}) == [placed(1, mask="2,3")]


@real_vllm
@pytest.mark.parametrize("value", ["-1", "1.5", "xpu:1", "2"])
def test_a_bad_value_is_named_with_the_card_count(value):
    [worker] = start_workers({OFFSET: value}, cards=2)
    assert worker["error"].startswith(f"UsageError: {OFFSET}={value}, with 2 XPU card(s)")


@real_vllm
def test_every_rank_fails_when_the_last_is_out_of_range():
    workers = start_workers({OFFSET: "1"}, cards=2, tensor_parallel_size=2)
    assert ["xpu:2, which is out of range" in worker["error"] for worker in workers] == [True, True]


@real_vllm
def test_a_data_parallel_shard_out_of_range_is_named():
    needs_release(0, 22)
    first, second = start_workers({OFFSET: "1"}, cards=2, data_parallel_size=2)
    assert first == placed(1)
    assert second["error"].startswith(f"UsageError: {OFFSET}=1, with 2 XPU card(s) visible, puts a worker on xpu:2")


@real_vllm
def test_a_mask_that_vllm_sets_for_each_engine_is_named():
    masks = [{"ZE_AFFINITY_MASK": "0"}, {"ZE_AFFINITY_MASK": "1"}]  # as vLLM 0.14 starts them
    for mask, worker in enumerate(start_workers({OFFSET: "1"}, worker_env=masks, data_parallel_size=2)):
        assert f"{OFFSET}=1, with 1 XPU card(s)" in worker["error"]
        assert f"ZE_AFFINITY_MASK={mask}. Older vLLM" in worker["error"]


@real_vllm
def test_device_ids_clash():
    needs_release(0, 26)
    [worker] = start_workers({OFFSET: "1"}, device_ids=[2])
    assert f"{OFFSET}=1, with 4 XPU card(s) visible, clashes with --device-ids 2" in worker["error"]


@real_vllm
def test_installing_again_adds_nothing():
    prelude = "from crosscard.integrations.vllm.patches.device_offset import install; install(); install()"
    assert start_workers({OFFSET: "1"}, prelude=prelude) == [placed(1)]


@real_vllm
def test_a_vllm_that_has_the_variable_is_left_alone():
    upstream = f"""
from vllm import envs
from vllm.v1.worker.xpu_worker import XPUWorker
envs.environment_variables[{OFFSET!r}] = lambda: 1
stock = XPUWorker.init_device
def init_device(self):
    self.local_rank += envs.{OFFSET}
    stock(self)
XPUWorker.init_device = init_device
"""
    assert start_workers({OFFSET: "1"}, prelude=upstream) == [placed(1)]


@real_vllm
def test_code_compiled_for_another_card_is_not_reused():
    prelude = f"""
from vllm import envs, plugins
plugins.load_general_plugins()
assert envs.compile_factors()[{OFFSET!r}] == 1
"""
    assert start_workers({OFFSET: "1"}, prelude=prelude) == [placed(1)]


@real_vllm
def test_a_vllm_whose_worker_has_changed_does_not_start_on_the_wrong_card():
    prelude = """
from vllm.v1.worker import xpu_worker
xpu_worker.Renamed = vars(xpu_worker).pop("XPUWorker")
"""
    renamed = {"prelude": prelude, "worker_cls": "vllm.v1.worker.xpu_worker.Renamed"}
    assert start_workers({}, **renamed) == [placed(0)]  # where it would go, unpatched
    with pytest.raises(AssertionError, match=r"UsageError: The patch 'device-offset'.* is missing.*XPUWorker"):
        start_workers({OFFSET: "1"}, **renamed)  # it fails before there is a worker


def test_nothing_is_imported_or_hooked_when_the_variables_are_unset():
    code = """
import sys
from crosscard.integrations.vllm.patches import device_offset, worker_mask
finders = list(sys.meta_path)
device_offset.install(), worker_mask.install()
assert sys.meta_path == finders and not {"torch", "vllm"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], env={}, check=True)
