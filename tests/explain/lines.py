"""Lines that many of the cases are composed from."""

from crosscard.explain import explain_lines


def ids(text):
    return [found.id for found in explain_lines([text])]


def oom(asked, total="11.33 GiB", free="11.31 GiB", held="0 bytes", device="XPU"):
    free = f" of which {free} is free" if free else ""
    return (
        f"torch.OutOfMemoryError: {device} out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of "
        f"{total}{free}. Of the allocated memory {held} is allocated by PyTorch, and 0 bytes is reserved by PyTorch "
        "but unallocated. Please use `empty_cache` to release all unoccupied cached memory.\n"
    )


MASK = (
    "2026:10:03-14:20:08: 8112:[0] |CCL_WARN| comm_dev_uuids is not sub-vector of node_dev_uuids, comm_dev_uuids size "
    "2, node_dev_uuids size 1, this may happen due to narrow device affinity mask (0)\n"
)
PIDFD = "2026:03:13-10:36:27:(  636) |CCL_WARN| pidfd is not supported, fallbacks to drmfd exchange mode\n"
BAR = "WARNING: Resizable BAR not detected for device 0000:03:00.0\n"
BARE_OOM = "RuntimeError: level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)\n"
LOST = "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)\n"
NO_XPU = "RuntimeError: No XPU devices are available.\n"
STEP = "{'loss': 0.0132, 'grad_norm': 0.9, 'epoch': 0.01}\n"
KILL = "[ 81.9] Out of memory: Killed process 9340 (python3) total-vm:71203344kB\n"
SYNCING = '  File "trl/trainer/grpo_trainer.py", line 931, in _move_model_to_vllm\n'
STARTING = '  File "vllm/v1/worker/gpu_worker.py", line 136, in load_model\n'
IN_LOADER = '  File "vllm/model_executor/layers/linear.py", line 866, in weight_loader\n'
IN_TRITON = '  File "triton/runtime/build.py", line 50, in _build\n'
ON_INTEL = "torch 2.13.0+xpu\n"
XE = "xe 0000:03:00.0: [drm] "
CCL = "2026:03:02-09:14:05:( 5120) |CCL_ERROR| "
GONE = ": cannot open shared object file: No such file or directory\n"
NO_RESOURCES = "RuntimeError: UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)\n"
ZERO_FREE = "ValueError: Free memory on device {}(0.0/22.71 GiB) on startup is less than desired GPU memory utilization"
FREE_QUERY = "RuntimeError: The device ({}) doesn't support querying the available free memory."
BUILD_LOG = "RuntimeError: The program was built for 1 devices\nBuild program log for '{}':"
WEDGED = XE + "*ERROR* CRITICAL: Xe has declared device 0000:03:00.0 as wedged."
RESET = XE + "GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=22\n"
WATCHDOG = "[rank1]:[E511 ProcessGroupNCCL.cpp:688] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n"
