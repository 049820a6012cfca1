"""Logs and the findings each must give, in order. Messages follow their sources' wording; the logs are composed."""

from pathlib import Path

from crosscard.doctor.explain import explain_lines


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
FREE_QUERY = "RuntimeError: The device ({}) doesn't support querying the available free memory."

_SPELLINGS = {
    "false-oom": [
        oom("2097152 bytes"),
        oom("512.00 KiB", free="11,581.44 MiB"),
        oom("3.90 GiB"),
        oom("2.00 MiB", free=None),
        "XPU out of memory. Tried to allocate 2.00 MiB (GPU 0; 15.11 GiB total capacity; 0 bytes already allocated; "
        "0 bytes reserved in total by PyTorch)",
        "devices: 2\n" + BARE_OOM,
        BARE_OOM + oom("2.00 MiB"),
        BAR + oom("2.00 MiB"),
    ],
    "true-oom": [
        oom("2.00 MiB", free="1.50 MiB"),
        oom("20.00 MiB", free="38.00 MiB", held="11.02 GiB"),
        oom("900.00 MiB", free="0.50 GiB"),
        oom("6.00 GiB", free="5.10 GiB"),
        oom("1.00 TiB"),
        oom("2.00 GiB", free="11.33 GiB", held="10.50 GiB"),
        oom("64.00 MiB", free=None, held="6.00 GiB"),
        oom("2.00 MiB", device="CUDA"),
        oom("24.00 GiB") + BARE_OOM,
        "torch.AcceleratorError: CUDA error: out of memory",
        STEP + BARE_OOM,
        "device_count: 1\nRuntimeError: Allocation is out of device memory on current platform.",
        "ZE_AFFINITY_MASK=0\n" + BARE_OOM,
        MASK + oom("24.00 GiB") + "TimeoutError: RPC call to execute_model timed out.",
        "ValueError: Free memory on device xpu:0 (3.1/11.33 GiB) on startup is less than desired GPU memory",
        "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "(4.00 GiB KV cache is needed, which is larger than the available KV cache memory (1.20 GiB).",
    ],
    "single-alloc-limit": [
        oom("4.00 GiB", total="15.11 GiB", free="15.11 GiB", held="1024 bytes"),
        oom("5120.00 MiB", total="15.11 GiB", free=None),
        "RuntimeError: Current platform can NOT allocate memory block with size larger than 4GB!",
        "zeMemAllocDevice returned ZE_RESULT_ERROR_UNSUPPORTED_SIZE",
    ],
    "mask-hides-peer": [
        MASK,
        STEP + MASK,
        MASK + "  File train.py, line 9, in training_step\n2026:10:03-14:20:09: 8112 |CCL_WARN| no membind support",
        MASK + STEP + MASK,
        MASK + 'INFO: 127.0.0.1:4 - "GET /health HTTP/1.1" 200 OK\nAvg generation throughput: 0.0 tokens/s',
        MASK + 'INFO: 127.0.0.1:4 - "POST /update_named_param/ HTTP/1.1" 200 OK\nwaiting for broadcast to complete',
        MASK + "TimeoutError: RPC call to execute_model timed out.\nAttributeError: 'NoneType' has no attribute 'x'",
        PIDFD + STEP + MASK,
    ],
    "host-ram-mirror": ["python3 invoked oom-killer: gfp_mask=0x140dc2\n xe_ttm_tt_populate+0x71/0x130 [xe]\n" + KILL],
    "device-lost": [
        LOST,
        LOST + BARE_OOM,
        MASK + LOST + "KeyboardInterrupt",
        "ze error at zeEventHostSynchronize, code: ZE_RESULT_ERROR_DEVICE_LOST",
        "i915 0000:03:00.0: [drm] GPU HANG: ecode 12:10:85def5fa, in python3 [4112]",
        "xe 0000:03:00.0: [drm] *ERROR* CRITICAL: Xe has declared device 0000:03:00.0 as wedged.",
        "xe 0000:03:00.0: [drm] GT0: Engine memory CAT error: class=ccs, logical_mask: 0x1, guc_id=2",
        "NVRM: Xid (PCI:0000:2a:00): 79, GPU has fallen off the bus.",
    ],
    "p2p-corruption": [
        "peer memcpy 0 -> 1: 4096 mismatches",
        "copy xpu:0 -> xpu:1 checksum FAIL",
        "P2P copy gave wrong data",
        "device-to-device copy: 12 values differ",
        "data mismatch after peer copy",
    ],
    "p2p-unavailable": [
        "zeMemOpenIpcHandle failed: 0x78000004",
        "xe 0000:03:00.0: cannot be used for peer-to-peer DMA as the client and provider do not share",
        "Cuda failure 'peer access is not supported between these two devices'",
    ],
    "igpu-selected": [FREE_QUERY.format("Intel(R) Arc(TM) Graphics"), FREE_QUERY.format("Intel(R) UHD Graphics 770")],
    "bad-selector": [
        'what():  Error parsing selector string "level_zero:gpu:2"  Too many colons (:)',
        "RuntimeError: Too many colons (:)",
        'ONEAPI_DEVICE_SELECTOR parsing error. Backend is required but missing from "gpu:0"',
        "Incomplete selector!  Try 'level_zero:*' if all devices under the backend was original intention.",
        "what():  error parsing device number: arc",
        "sub-devices can only be requested when parent device is specified by number or wildcard",
        "All negative(discarding) filters must appear after all positive(accepting) filters!",
    ],
    "no-device": [
        BAR,
        BAR + NO_XPU,
        "OSError: libze_loader.so.1: cannot open shared object file: No such file or directory",
        "PermissionError: [Errno 13] Permission denied: '/dev/dri/renderD128'",
        "open /dev/dri/renderD129: Permission denied",
        "AssertionError: Torch not compiled with XPU enabled",
        "zeInit returned 0x78000001",
        "what():  No device of requested type 'info::device_type::gpu' available.",
        "RuntimeError: Failed to infer device type, please set the environment variable",
        "RuntimeError: No CUDA GPUs are available",
    ],
    "ccl-ipc-exchange": [
        PIDFD + "^C\nKeyboardInterrupt",
        "|CCL_ERROR| ze_fd_manager.cpp:214 fill_device_fds: condition fds[dev_idx] > 0 failed",
        MASK + "pidfd_getfd failed: convert_from_fd: 14, fd: 71, errno: Operation not permitted",
    ],
    "shm-too-small": [
        "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Xk2 (size 7340384)",
        "include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device",
        "failed to extend /dev/shm/nccl-a to 9637892 bytes: No space left on device",
        "OSError: [Errno 28] No space left on device: '/psm_5c1f'",
        "RuntimeError: unable to write to file </torch_91_2_0>: No space left on device (28)",
        "Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "It is possible that dataloader's workers are out of shared memory.",
        "RuntimeError: Insufficient space in /dev/shm for the message queue: 160 MiB required, 64 MiB free.",
    ],
    "runtime-lib-clash": [
        "ImportError: libsycl.so.8: undefined symbol: urDeviceGetSelected, version LIBUR_LOADER_0.10",
        "ImportError: /env/torch/lib/libc10_xpu.so: undefined symbol: _ZNK4sycl3_V16device32ext_oneapi_supports",
        "OSError: /opt/intel/oneapi/ccl/2021.15/lib/libccl.so.1: undefined symbol: MPI_Session_init",
        "ImportError: /env/lib/libsycl.so.8: undefined symbol: xptiCheckTraceEnabled",
    ],
    "sync-same-device": ["RuntimeError: Attempting to use the same CUDA device (UUID: 1) for multiple distinct roles"],
    "sync-stale-group": ["RuntimeError: start_weight_update called while a weight update is already active."],
    "sync-name-mismatch": [
        "KeyError: 'layers.0.self_attn.qkv_proj.base_layer.weight'",
        "KeyError: '_orig_mod.model.norm.weight'",
        "    param = params_dict[name]\n            ~~~~~~~~~~~^^^^^^\nKeyError: 'embed_tokens.weight'",
    ],
}
_HARMLESS = [
    "",
    KILL,
    MASK + STEP,
    MASK + STEP + "KeyboardInterrupt",
    MASK + "  1%|          | 2/200 [00:31<51:02, 15.47s/it]",
    MASK + "No available shared memory broadcast block found in 60 seconds.\nINFO:     Application startup complete.",
    MASK + 'INFO:     127.0.0.1:5 - "POST /v1/chat/completions HTTP/1.1" 200 OK',
    MASK + "rank 0: all_reduce ok",
    MASK + "broadcast completed in 0.2 s",
    MASK + "ZeroDivisionError: division by zero",
    MASK + "100%|██████████| 8/8 [00:02<00:00, 3.71it/s]",
    MASK + "Avg generation throughput: 41.3 tokens/s",
    MASK + "step 12",
    MASK + "mean reward=0.25",
    MASK + "weight sync took 1.2 s",
    PIDFD + STEP,
    BAR + STEP,
    "UserWarning: XPU device count is zero!\n" + STEP,
    FREE_QUERY.format("Intel(R) Arc(TM) B580 Graphics"),
    FREE_QUERY.format("Intel(R) Graphics [0xe211]"),
    "Free memory on device (11.2/11.33 GiB) on startup. Desired GPU memory utilization is (0.9, 10.2 GiB).",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 2097152 bytes.",
    "<LOADER>[INFO]: failed to load adapter 'libur_adapter_cuda.so.0': cannot open shared object file",
    "ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    "OSError: [Errno 28] No space left on device: '/data/checkpoint-500'",
    "KeyError: 'prompt'",
    "ValueError: too many colons (:) in address",
    "peer copy 0 -> 1: 0 mismatches",
    "P2P copy xpu:0 -> xpu:1 mismatches=0",
    "Connection reset by peer\nRuntimeError: size mismatch for lm_head.weight",
    "zeMemOpenIpcHandle returned ZE_RESULT_SUCCESS",
    "WARNING: CPU: 3 at xe_ttm_tt_populate+0x71/0x130 [xe]",
]
_CHAINS = [
    (NO_XPU + "ONEAPI_DEVICE_SELECTOR parsing error. Device must be specified.", ["bad-selector", "no-device"]),
    (LOST + "peer copy: 10 mismatches", ["p2p-corruption", "device-lost"]),
    (oom("24.00 GiB") + LOST, ["true-oom", "device-lost"]),
    (MASK + PIDFD + "KeyboardInterrupt", ["ccl-ipc-exchange", "mask-hides-peer"]),
    (oom("2.00 MiB") + oom("24.00 GiB"), ["false-oom", "true-oom"]),
]

LOGS = sorted((Path(__file__).parent / "logs").glob("*.log"))
CASES = [
    *((log.read_text(), [] if log.stem == "none" else [log.stem]) for log in LOGS),
    *((text, [id]) for id, texts in _SPELLINGS.items() for text in texts),
    *((text, []) for text in _HARMLESS),
    *_CHAINS,
]
