"""Every finding's cause and remedy. docs/troubleshooting.md has an entry for each; ids are public and never change."""

from typing import NamedTuple


class Entry(NamedTuple):
    """What is said of a finding wherever it appears."""

    cause: str
    remedy: str


CATALOGUE = {
    "runtime-lib-clash": Entry(
        "The process loaded oneAPI runtime libraries from two releases. Usually a system oneAPI shadows the one that "
        "came with the torch wheel.",
        "Start from a shell that has not sourced `setvars.sh`, and take /opt/intel/oneapi out of `LD_LIBRARY_PATH`. "
        "`crosscard doctor` checks for the clash.",
    ),
    "bad-selector": Entry(
        "`ONEAPI_DEVICE_SELECTOR` is malformed, so the SYCL runtime refuses it.",
        "Write it as `level_zero:0` or `level_zero:0,1`, or unset it and let `crosscard run` place each role. "
        "`crosscard devices` shows what a value selects.",
    ),
    "misleading-mask": Entry(
        "A mask or selector does not select what it seems to.",
        "List card numbers in rising order, such as `ZE_AFFINITY_MASK=0,1`, or unset it and let `crosscard run` "
        "place each role. `crosscard devices` shows the index each card gets.",
    ),
    "no-device": Entry(
        "The runtime sees no usable card.",
        "Run `crosscard devices`, which gives the reason for each card it cannot see. The usual ones: the Level Zero "
        "loader or GPU driver is not installed, the user is not in the `render` group, a container lacks "
        "`--device /dev/dri`, or Resizable BAR is off.",
    ),
    "igpu-selected": Entry(
        "The job is probably running on the integrated GPU instead of a discrete card.",
        "Unset `ZE_AFFINITY_MASK` and `ONEAPI_DEVICE_SELECTOR`, which may hide the discrete cards, and run `crosscard "
        "devices`. Give `crosscard run` a discrete card's index, from the first column, as `--trainer-cards` or "
        "`--server-cards`. For any other launcher, set `ZE_AFFINITY_MASK` to that card's number.",
    ),
    "suspect-driver": Entry(
        "Compute runtime 25.44 to 26.18 can expose a bug in the xe driver of Linux before 7.1, which makes "
        "allocations fail once a process sees two cards.",
        "Move to compute runtime 26.22.38646.4 or later, or Linux 7.1 or later. Until then, show each process one "
        "card with `crosscard run --layout mask`.",
    ),
    "driver-hang": Entry(
        "The driver did not answer before the probe's deadline.",
        "Look for a stuck or reset card with `sudo dmesg | crosscard explain`. Stop whatever else uses the card, "
        "reboot if it stays stuck, and run `crosscard doctor` again.",
    ),
    "driver-crash": Entry(
        "The driver crashed the process that called it.",
        "Install the Level Zero loader and the compute runtime from one release, and unset any debug variables. If "
        "it persists, send the output of `crosscard doctor --report report.md` to the driver's maintainers.",
    ),
    "card-copy-wrong": Entry(
        "Data copied from the host to a card and back comes back wrong, with no other card involved. No layout or "
        "transport avoids that.",
        "Do not train on this card, and distrust its earlier results. Look for faults with `sudo dmesg | crosscard "
        "explain`, unset any debug variables, update the driver and firmware, and run `crosscard doctor` again. If it "
        "persists, try another slot or card.",
    ),
    "false-oom": Entry(
        "An allocation failed as out of memory although the card has room for it. On Intel cards this happens when "
        "a process sees two cards and the driver cannot map the memory for the second.",
        "Show each process one card with `crosscard run --layout mask`, which syncs weights through shared memory. "
        "`crosscard doctor` confirms the fault and tests the stopgaps. The lasting fix is Linux 7.1 or later, or "
        "compute runtime 26.22.38646.4 or later.",
    ),
    "false-zero-free": Entry(
        "vLLM read no free memory at all at start-up. On XPU it asks Level Zero's extension for usable memory, which "
        "older drivers, such as compute runtime 26.05, leave at 0 for an idle card. That was reported under a mask, "
        "but may not depend on one. A card that really is full prints the same.",
        "Compare with `crosscard devices`. If the card is idle, move to compute runtime 26.18 or later, or to a vLLM "
        "that falls back on torch's figure. If it is full, find what holds it with `xpu-smi ps`, and stop that.",
    ),
    "single-alloc-limit": Entry(
        "One allocation of 4 GiB or more failed although the card has room. Some cards, such as the Arc A series, "
        "limit the size of a single allocation.",
        "Keep each tensor under 4 GiB: use a smaller batch or shorter sequences, a 16-bit dtype, or split the tensor. "
        "`crosscard doctor` rules out the false out-of-memory fault, which looks similar.",
    ),
    "true-oom": Entry(
        "The card has too little free memory for the request.",
        "Ask for less: a smaller batch, shorter sequences, gradient checkpointing or LoRA; for vLLM, adjust "
        "`--gpu-memory-utilization` or lower `--max-model-len`. If the trainer and the server share a card, give "
        "each its own with `crosscard run`.",
    ),
    "out-of-resources": Entry(
        "The runtime ran out of something and did not say what. Most often it is card memory, for a batch or model "
        "that is too large; otherwise host RAM, or a kernel that asks for more than the card has.",
        "Watch `xpu-smi stats -d 0` and `free -h` during a run. If the card fills, lower the batch size, "
        "`--gpu-memory-utilization` or `--max-model-len`. If host RAM fills, or neither does, run `crosscard doctor` "
        "and `sudo dmesg | crosscard explain`.",
    ),
    "host-ram-mirror": Entry(
        "Host RAM fills in step with card memory. Compute runtime 26.09 and later can pin a host copy of each "
        "allocation when a process sees two cards.",
        "Show each process one card with `crosscard run --layout mask`, or `--layout worker-mask` for a server on "
        "several cards. Otherwise use compute runtime 26.05, or Intel's debug keys "
        "`NEOReadDebugKeys=1 EnableDeferBacking=0`, which Intel discourages in production.",
    ),
    "p2p-corruption": Entry(
        "Copies from one card to another deliver wrong data. It has been seen with cards behind a PCIe switch.",
        "Keep data off the card-to-card path: `crosscard run --layout mask --transport shm` syncs through host "
        "memory and verifies the result. `crosscard doctor` compares peer copies. Distrust results of earlier runs "
        "that used collectives.",
    ),
    "p2p-unavailable": Entry(
        "One card cannot open another's memory, as the host has no working peer-to-peer path between them.",
        "For weight sync, use `crosscard run --transport shm`, which needs none. For tensor parallelism, set "
        "`CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD`, `CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD` and "
        "`CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD` to 4294967296, and `CCL_SYCL_ALLTOALL_TMP_BUF=1`.",
    ),
    "peer-import-refused": Entry(
        "The driver says that two cards can reach each other's memory, but the kernel refuses to import one card's "
        "memory into the other. Allocations then fail in a process that sees both.",
        "Show each process one card with `crosscard run --layout mask --transport shm`. Where a process must see "
        "several, use a setting that `crosscard doctor` reports to work, or move to compute runtime 26.22.38646.4 or "
        "later.",
    ),
    "device-lost": Entry(
        "A card faulted or hung and the kernel reset it, so the work on it was lost.",
        "Restart the job; reboot if `crosscard doctor` finds the card still stuck. If it happens during collectives, "
        "set `CCL_ZE_CACHE_OPEN_IPC_HANDLES=0`. Newer GuC firmware has helped some users.",
    ),
    "no-fp64": Entry(
        "The code uses float64, which this card cannot compute in. The Arc A series and most integrated GPUs cannot.",
        "Cast to float32 before moving a tensor to the card, or do that step on the CPU; NumPy arrays are float64 by "
        "default. `crosscard devices` names the card.",
    ),
    "no-bf16": Entry(
        "vLLM refuses bfloat16 on this card. On the Arc A770 it does so because of a known accuracy fault.",
        "Add `--dtype float16` to the server's command in `crosscard run --server`. The trainer can stay in bfloat16: "
        "the sync casts to the server's dtype.",
    ),
    "triton-toolchain": Entry(
        "Triton cannot build or load its kernels. At run time it needs a C++ compiler, the Python, SYCL and Level "
        "Zero headers, and `ocloc` or a visible OpenCL platform, all in the build of Triton that matches torch.",
        "Install `g++`, `python3-dev`, `libze-dev` and `intel-ocloc`. Unset a stale `ONEAPI_ROOT`, and a "
        "`level_zero:` selector, which hides OpenCL. Keep only the Triton that came with torch, and delete "
        "~/.triton/cache. `crosscard doctor` tries a kernel.",
    ),
    "ccl-transport-init": Entry(
        "oneCCL cannot start its transport: it finds no usable libfabric provider, or no MPI.",
        "Set `CCL_ATL_TRANSPORT=ofi` and `FI_PROVIDER=tcp`. Unset a stale `FI_PROVIDER_PATH`, `CCL_ROOT` or "
        "`I_MPI_ROOT`, or point it at the oneCCL in use. For weight sync, `crosscard run --transport shm` needs no "
        "oneCCL.",
    ),
    "ccl-ipc-exchange": Entry(
        "oneCCL cannot pass memory handles between processes. That needs ptrace permission over the peer, or "
        "/dev/dri/by-path.",
        "In Docker, add `--cap-add SYS_PTRACE` and `-v /dev/dri/by-path:/dev/dri/by-path`. For weight sync, "
        "`crosscard run --transport shm` needs neither.",
    ),
    "shm-too-small": Entry(
        "/dev/shm is too small for the buffers that processes share. Docker's default is 64 MB.",
        "Start the container with `--shm-size 8g` or `--ipc host`. The weight sync of `crosscard run` does not use "
        "/dev/shm, but vLLM, collectives and data loaders do.",
    ),
    "mask-hides-peer": Entry(
        "A mask hides a peer's card from a member of an XCCL group, which can hang the first collective.",
        "Keep the masks and sync through shared memory with `crosscard run --layout mask --transport shm`, or leave "
        "every card visible with `crosscard run --layout index`. `crosscard doctor` tests both.",
    ),
    "no-xpu-backend": Entry(
        "The process group cannot take XPU tensors: it was made for gloo or NCCL, or this torch has no XCCL.",
        'Pass `backend="xccl"` to `init_process_group`, with an XPU build of torch 2.8 or later, or move the tensors '
        "to the CPU for gloo. `crosscard doctor` tests a broadcast between the cards.",
    ),
    "collective-failed": Entry(
        "A broadcast between two cards failed, hung or delivered wrong data.",
        "Sync weights without a collective: `crosscard run --layout mask --transport shm`. To pursue the fault, "
        "attach the output of `crosscard doctor --report report.md` to a report for the collective library.",
    ),
    "sync-needs-cuda": Entry(
        "TRL 1.11 and later sync weights through vLLM's NCCL engine, which works on CUDA cards only.",
        "Call `crosscard.enable_trl()` before building the trainer, and start both sides with `crosscard run`.",
    ),
    "sync-same-device": Entry(
        "Two members of one collective group, usually the trainer and the server, are on the same card.",
        "Give each its own card: `crosscard run --trainer-cards 0 --server-cards 1` with your two commands.",
    ),
    "sync-stale-group": Entry(
        "The server still holds the weight update of an earlier trainer, which ended without closing it.",
        "Restart the server. With `crosscard.enable_trl()` and a server started by `crosscard run`, a restarted "
        "trainer reconnects by itself.",
    ),
    "sync-name-mismatch": Entry(
        "The server was sent a tensor name that its model does not have. Wrappers such as PEFT, FSDP and "
        "torch.compile change names.",
        "Serve the same model that you train. Merge adapters and strip wrapper prefixes before sending. Current TRL "
        "does both, so upgrade it, call `crosscard.enable_trl()` and start with `crosscard run`.",
    ),
    "sync-shape-mismatch": Entry(
        "A tensor that the trainer sent has another shape than the server's. The two hold different models or "
        "vocabularies, or one side is quantised or sharded.",
        "Serve the checkpoint that you train; after resizing the embeddings, save the model and serve that. Gather "
        "sharded weights and dequantise 4-bit ones before sending. With `crosscard.enable_trl()` and `crosscard run`, "
        "the error names the tensor and both shapes.",
    ),
    "sync-policy-mismatch": Entry(
        "Even with equal weights, the server would not compute the trainer's policy. Their configs or tied weights "
        "differ, the trainer computes with something that is not sent, or the server keeps a copy of old weights.",
        "The evidence names the difference, or where to look. Once it is gone, `sync.check(model)` measures the gap. "
        "If you find no difference, attach `crosscard doctor --report report.md` to a crosscard bug report.",
    ),
    "weights-not-finite": Entry(
        "A weight is a NaN or an infinity in the server's dtype, so the version was refused. The training has "
        "diverged, or a value is too large for float16.",
        "Look at the loss and the gradient norm, and resume from an earlier checkpoint. If the trainer's values are "
        "finite, serve in bfloat16. A faulty copy between cards can also spoil a gradient: `crosscard doctor` tests "
        "those.",
    ),
    "patch-missing": Entry(
        "This release of vLLM or TRL lacks something that crosscard patches, and that a safe sync or the choice of a "
        "card rests on.",
        "Install a release in the range that the evidence gives, or upgrade crosscard, and run `crosscard doctor` "
        "again.",
    ),
    "bad-usage": Entry(
        "crosscard refused an argument, a variable, or the way the server was started or is being used.",
        "The evidence names the value and the fix. `crosscard run --dry-run` shows a set-up that fits the host.",
    ),
    "sync-failed": Entry(
        "A small crosscard sync between two processes failed.",
        "The evidence holds the error. If it does not name a fix, attach the output of "
        "`crosscard doctor --report report.md` to a crosscard bug report.",
    ),
    "probe-failed": Entry(
        "A probe failed in a way that matches no known fault.",
        "The evidence holds the error. `crosscard doctor --report report.md` writes the versions and a minimal "
        "reproduction for a bug report.",
    ),
}
