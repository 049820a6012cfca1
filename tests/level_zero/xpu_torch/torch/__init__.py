"""Imports the real torch, and gives it an `xpu` device whose hardware is the test driver.

Tensors stay on the CPU, and each move to `xpu` allocates through Level Zero. XCCL is played by gloo.
TEST_DRIVER_FAULTS can also hold:

  runtime-oom       With two cards visible, allocation fails above Level Zero.
  masked-xccl-hang  A collective never returns when the process sees one card.
  xccl-corrupt      A broadcast delivers wrong data.
  triton            The codec takes the tensors for a card's, and tries Triton's kernels, which then find no card.
  vllm              vLLM finds its XPU platform, and a memory query that asks the driver as vllm-xpu-kernels does.
"""

import ctypes
import importlib
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.remove(str(Path(__file__).parent.parent))
del sys.modules["torch"]
torch = importlib.import_module("torch")
dist = importlib.import_module("torch.distributed")
level_zero = importlib.import_module("crosscard.doctor.probes.level_zero")

faults = os.environ["TEST_DRIVER_FAULTS"].split()
api = level_zero.LevelZero()
devices = api.gpus()[0][1]
uuids = [api.uuid(device) for device in devices]


def allocate(index):
    own_card_only = os.environ.get("SYCL_UR_L0_RESTRICT_USM_RESIDENCY_TO_P2P") == "1"
    try:
        if "runtime-oom" in faults and len(uuids) > 1 and not own_card_only:
            raise MemoryError
        shown = [uuids[index]] if own_card_only else uuids
        level_zero._Context(shown).allocate(shown.index(uuids[index]), 2 << 20)
    except (MemoryError, level_zero.LevelZeroError):
        raise torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2.00 MiB.") from None


class OnTestDriver(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            if isinstance(value, str | torch.device) and str(value).startswith("xpu:"):
                allocate(int(str(value)[4:]))
                return "cpu"
            return value

        if function is torch.device:
            return function(*args)
        if function is torch.zeros and str(kwargs.get("device")).startswith("xpu"):
            args = (1,)  # Card memory takes no host RAM.
        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


def broadcast(data, src, real=dist.broadcast):
    if "masked-xccl-hang" in faults and len(uuids) == 1:
        print("CCL_WARN| comm_dev_uuids is not sub-vector of node_dev_uuids", flush=True)
        signal.pause()
    real(data, src)
    if "xccl-corrupt" in faults and dist.get_rank() != src:
        data[0] += 1


def init_process_group(backend, real=dist.init_process_group, **options):
    real("gloo", **options)


def usable_memory(index):
    usable = level_zero.ze.ze_device_usablemem_size_ext_properties_t()
    properties = level_zero.ze.ze_device_properties_t(pNext=ctypes.addressof(usable))
    api.call("zeDeviceGetProperties", devices[index], ctypes.byref(properties))
    return usable.currUsableMemSize, 12 << 30


if "vllm" in faults:
    for name in ("", "._C", "._moe_C", "._xpu_C"):
        sys.modules[f"vllm_xpu_kernels{name}"] = mock.MagicMock(__spec__=mock.Mock())
    torch.ops._C_cache_ops.getMemoryInfo = usable_memory
    torch.xpu.mem_get_info = lambda index: (12000 << 20, 12 << 30)
    torch.xpu.is_available = lambda: "vllm.platforms" in sys.modules
    torch.accelerator.memory_stats = lambda device: {}
    torch.accelerator.memory_reserved = lambda device: 0
if "triton" in faults:
    codec = importlib.import_module("crosscard.sync.codec")
    codec.HostEncoder = lambda image, device: codec.DenseEncoder(
        image, device, codec.kernel_fault(device.where, "sender")
    )

torch.xpu.init = lambda: None
torch.xpu.set_device = lambda index: None
torch.xpu.device_count = lambda: len(uuids)
torch.xpu.get_device_properties = lambda index: SimpleNamespace(uuid=uuids[index])
dist.is_backend_available = lambda backend: True
dist.broadcast, dist.init_process_group = broadcast, init_process_group
OnTestDriver().__enter__()
