# Every finding, in the order in which `doctor` lists them. A new cause is one entry here, and one log in
# tests/explain/logs. Take its messages from the source that prints them.
#
# An entry:
#   cause, remedy  What the user reads. A sign may have a more exact pair of its own; the first that is seen wins.
#   explains       Findings that follow from this one, and so become its evidence.
#   optional       Libraries try this, catch the error and quote it in a warning. There it has the rank `warning`.
#   raised         The rank of an error of crosscard's own that carries this id.
#
# A sign:
#   says     One message a line. Case, spaces and quotes do not count. {a|b} is a choice, # a number, * a name and ...
#            up to 160 characters. A message starts with none of the last three.
#   then     A regular expression for the flat text that follows (see passages.py). Bound every repeat.
#   where    Settings that the text around it must meet: by name from context.yaml, or written here.
#   needs    Clues from context.yaml that the log must all show. It must show none of `unless`.
#   until    Clues that clear it when they follow it, in place of a warning's usual ones.
#   figures  What the figures in torch's out-of-memory message must show (see memory.py).
#   rank     cause     The default.
#            general   Causes can bring it on, so it is listed after them.
#            warning   Runs can go on after it. It counts with neither of those, if no work, progress or error follows.
#            hang      A warning that counts only if the log then stops, or a wait runs out.
#            symptom   It counts with none of those.
#            relayed   It passes another's failure on, and counts only alone.

runtime-lib-clash:
  cause: The process loaded oneAPI runtime libraries from two releases. Usually a system oneAPI shadows the one that
    came with the torch wheel.
  remedy: Start from a shell that has not sourced `setvars.sh`, and take /opt/intel/oneapi out of `LD_LIBRARY_PATH`.
    `crosscard doctor` checks for the clash.
  explains: [no-device, triton-toolchain]
  optional: true
  signs:
  - says: |
      version LIBUR_LOADER_# not {found|defined}
      undefined symbol: ur*, version LIBUR_
      undefined symbol: {_ZN|_ZNK|_ZTIN|_ZTVN}#{sycl|cl4|ccl}
      lib{sycl|ur_loader|ccl|umf|mkl_|pti|xpti|svml|imf|intlc|irng|torch_xpu|c10_xpu}*.so{|#}: version *{|#} not found
      version OPENCL_# not found (required by ...lib{sycl|mkl_|ccl|ur_}
  - says: |
      lib{sycl|ur_|ccl|umf|mkl_|pti|xpti|svml|imf|intlc|irng|ze_|igc|igdgmm}*.so{|#}: undefined symbol:
      lib{torch_xpu|c10_xpu|torch-xpu|intel-ext-pt-gpu}*.so: undefined symbol:
    then: (?!ijit)
  - says: "undefined symbol: {ze|zes}{Init|Driver|Device|Command|Mem|RTAS}"
    remedy: The Level Zero loader is older than its caller. Upgrade `libze1`, then check with `crosscard doctor`.
  - says: "{GLIBCXX|CXXABI}_# not found (required by ...lib{sycl|ur_|ze_|igc|ccl|mkl_|umf|torch_xpu|intel-ext-pt-gpu}"
    cause: An old libstdc++, usually conda's, shadows the one that Intel's libraries were built for.
    remedy: Upgrade or remove the environment's `libstdcxx-ng`, then check with `crosscard doctor`.
  - &library-absent
    says: |
      lib{sycl|ur_loader|ccl|umf|mkl_|pti|xpti|svml|imf|intlc|irng}*.so{|#}: cannot open shared object
      lib{torch_xpu|c10_xpu|torch-xpu|intel-ext-pt-gpu}*.so: cannot open shared object
      {c10_xpu|torch_xpu|sycl|intel-ext-pt-gpu}*.dll or one of its dependencies
    cause: "A library asks for a oneAPI runtime library that is not there: it was built for another oneAPI release than
      the one installed, or the runtime is missing."
    remedy: Install torch, Triton and vLLM's kernels for one oneAPI release, with the runtime packages that torch asks
      for, and delete ~/.triton/cache. Only a build that comes without them needs that release's `setvars.sh`. Then
      check with `crosscard doctor`.
  - <<: *library-absent
    says: "{libmpi*.so.12|libfabric.so.1|libtbb.so.12|libdnnl.so.3}: cannot open shared object"
    needs: [intel]

bad-selector:
  cause: "`ONEAPI_DEVICE_SELECTOR` is malformed, so the SYCL runtime refuses it."
  remedy: Write it as `level_zero:0` or `level_zero:0,1`, or unset it and let `crosscard run` place each role.
    `crosscard devices` shows what a value selects.
  explains: [no-device]
  signs:
  - says: |
      Error parsing selector string
      ONEAPI_DEVICE_SELECTOR {parsing error|Pre-Filter with illegal|environment variable: value}
      Incomplete selector!
      missing backend, format of filter
      error parsing {device number|sub-device index|sub-sub-device index}:
      sub-device{s can only be requested| can't be requested by number|s supported at this time}
      negative(discarding) filters must appear after
  - {says: "Too many colons (:)", then: "(?!in|for|found|online)"}
  - says: "Invalid device filter: ...Possible backend values"
    cause: "`SYCL_DEVICE_FILTER` is malformed. `ONEAPI_DEVICE_SELECTOR` has replaced it."

misleading-mask:
  cause: A mask or selector does not select what it seems to.
  remedy: List card numbers in rising order, such as `ZE_AFFINITY_MASK=0,1`, or unset it and let `crosscard run` place
    each role. `crosscard devices` shows the index each card gets.
  signs:
  - says: Unsupported ZE_AFFINITY_MASK format

no-device:
  cause: The runtime sees no usable card.
  remedy: "Run `crosscard devices`, which gives the reason for each card it cannot see. The usual ones: the Level Zero
    loader or GPU driver is not installed, the user is not in the `render` group, a container lacks `--device /dev/dri`,
    or Resizable BAR is off."
  signs:
  - &card-not-started
    says: |
      GuC firmware ...fetch failed
      Failed to initialize GPU, declaring it wedged
      probe with driver {xe|i915} failed
      {xe|i915}: probe of *:*:*.# failed
    remedy: The kernel driver could not start the card. Update the kernel and `linux-firmware`, rebuild the initramfs,
      power the host off and on, then check with `crosscard devices`.
  - <<: *card-not-started
    says: "{GuC init failed|GuC initialization failed|load failed: status = 0x}"
    where: [at-boot]
  - &no-card-warning
    says: "{Resizable BAR not detected|Small BAR device}"
    rank: warning
    until: [work, script-error, card-error]
    remedy: Turn on Resizable BAR and Above 4G Decoding in the firmware set-up, then check with `crosscard devices`.
  - <<: *no-card-warning
    says: Your graphics device * is not {properly|officially} supported
    # Each of the two drivers says this of cards that it leaves to the other.
    where: [{rivals: initializedxe initializedi915, before: 16000, after: 4000, otherwise: true}]
    remedy: This kernel is too old for the card. Upgrade it, then check with `crosscard devices`.
  - <<: *no-card-warning
    says: "lib{ze_loader|ze_intel_gpu|igc|igdfcl|igdgmm}.so{|#}: cannot open shared object"
    remedy: Install the Level Zero loader (`libze1`) and Intel's compute runtime, then check with `crosscard devices`.
  - <<: *no-card-warning
    says: "FATAL: Unknown device: deviceId"
    remedy: The compute runtime does not know this card. Upgrade it, then check with `crosscard devices`.
  - <<: *no-card-warning
    says: |
      /dev/dri{|/|/renderD#|/card#}{|:| failed:|, error:} {Permission denied|No such file}
      Permission denied: /dev/dri/
    remedy: Join the `render` group and log in again. In Docker, pass `--device /dev/dri` and `--group-add` with that
      group's number. Then check with `crosscard devices`.
  - says: "{Torch not compiled with XPU enabled|was compiled without XPU support|not linked with support for xpu}"
    remedy: This torch was built without XPU support. Install an XPU build, then check with `crosscard doctor`.
  - says: |
      No XPU devices {|are|were} {available|found}
      Number of {xpu|dpcpp} devices should be greater than zero
      you might not have an XPU device
      index is out of range. It must be in [0, 0)
      total number of device is 0
      No device of requested type
  # On an Intel host, that is a program written for CUDA.
  - {says: No CUDA GPUs are available, unless: [intel]}
  - &none-seen
    <<: *no-card-warning
    says: |
      {XPU|DPCPP} device count is zero
      {found 0 SYCL devices|No platforms found - run with --verbose|No device discovered}
      {Level Zero Initialization Error|Failed to initialize XPU devices|ZE_LOADER_DEBUG_TRACE:0 Drivers Discovered}
      xpu.is_available(){|)|:|=|==|->} False
    remedy: null
  - {<<: *none-seen, says: "xpu.device_count() {:|=|==|->} 0"}
  - {<<: *none-seen, says: CL_PLATFORM_NOT_FOUND_KHR, needs: [intel]}
  # Every build of torch can say this, and it is news only from one for XPU.
  - {<<: *none-seen, says: "XPU available: False", where: [{words: +xpu, after: 3000}]}
  # hwloc looks for cards on any host, for MPI and others.
  - <<: *none-seen
    says: zeInit...{RESULT_ERROR_UNINITIALIZED|78000001|2013265921}
    where: [{rivals: hwloc, before: 60, otherwise: true}]
  - {says: Failed to infer device type, rank: symptom}

too-few-cards:
  cause: The job asks for more cards than it can see.
  remedy: Compare its parallel sizes with `crosscard devices` in the same environment, where a mask or a container may
    hide cards. Ray counts only the cards that it was told of.
  signs:
  - says: |
      exceeds the number of visible XPU devices
      is larger than the number of available GPUs
      Total available GPUs # is less than total desired GPUs
      Cannot provide a placement group requiring

igpu-selected:
  cause: The job is probably running on the integrated GPU instead of a discrete card.
  remedy: Unset `ZE_AFFINITY_MASK` and `ONEAPI_DEVICE_SELECTOR`, which may hide the discrete cards, and run `crosscard
    devices`. Give `crosscard run` a discrete card's index, from the first column, as `--trainer-cards` or
    `--server-cards`. For any other launcher, set `ZE_AFFINITY_MASK` to that card's number.
  explains: [no-fp64]
  optional: true
  signs:
  - says: The device (Intel
    then: (?! .{0,40}? (?:arc\(tm\)(?:pro)?[ab]\d | datacenter | \[0x(?:56|e2|0bd))) .{1,60}? doesno?tsupportquerying
  - says: Build program log for Intel(R) {HD Graphics|UHD Graphics|Iris|Arc(TM) Graphics|Arc(TM) 130|Arc(TM) 140}
    rank: symptom
    needs: [discrete]

suspect-driver:
  cause: Compute runtime 25.44 to 26.18 can expose a bug in the xe driver of Linux before 7.1, which makes allocations
    fail once a process sees two cards.
  remedy: Move to compute runtime 26.22.38646.4 or later, or Linux 7.1 or later. Until then, show each process one card
    with `crosscard run --layout mask`.

driver-hang:
  cause: The driver did not answer before the probe's deadline.
  remedy: Look for a stuck or reset card with `sudo dmesg | crosscard explain`. Stop whatever else uses the card, reboot
    if it stays stuck, and run `crosscard doctor` again.

driver-crash:
  cause: The driver crashed the process that called it.
  remedy: Install the Level Zero loader and the compute runtime from one release, and unset any debug variables. If it
    persists, send the output of `crosscard doctor --report report.md` to the driver's maintainers.
  signs:
  - says: "{internal compiler error, abnormal program termination|IGC: Internal Compiler Error}"
    cause: Intel's graphics compiler crashed while it built a kernel.
    remedy: Install the compiler and the compute runtime from one release, and delete ~/.triton/cache. If it persists,
      send the kernel's name and `crosscard doctor --report report.md` to the compiler's maintainers.
  - {says: "Abort was called at # line in file", rank: symptom}
  - {says: "{segfault at|general protection|traps:}... in libze_intel_gpu.so", rank: symptom}

card-copy-wrong:
  cause: Data copied from the host to a card and back comes back wrong, with no other card involved. No layout or
    transport avoids that.
  remedy: Do not train on this card, and distrust its earlier results. Look for faults with `sudo dmesg | crosscard
    explain`, unset any debug variables, update the driver and firmware, and run `crosscard doctor` again. If it
    persists, try another slot or card.

false-oom:
  cause: An allocation failed as out of memory although the card has room for it. On Intel cards this happens when a
    process sees two cards and the driver cannot map the memory for the second.
  remedy: Show each process one card with `crosscard run --layout mask`, which syncs weights through shared memory.
    `crosscard doctor` confirms the fault and tests the stopgaps. The lasting fix is Linux 7.1 or later, or compute
    runtime 26.22.38646.4 or later.
  explains: [single-alloc-limit, out-of-resources]
  signs:
  - &torch-oom
    says: "{XPU|DPCPP} out of memory"
    then: (?:(?:(?!outofmemory).){0,400}?(?:bypytorch|isfree))?
    figures: room
    rank: general
  # Battlemage takes allocations of this size, so there a large one fails as a small one would.
  - {<<: *torch-oom, figures: room-for-4GiB, needs: [battlemage, several-cards], unless: [one-card, fixed-driver]}
  # The false error strikes at the first allocation, and only with two cards in view.
  - says: &bare-oom |
      {ZE_RESULT|UR_RESULT|PI}_ERROR_{OUT_OF_DEVICE_MEMORY|MEM_OBJECT_ALLOCATION_FAILURE}
      Allocation is out of device memory
      {zeMemAlloc|zeContextMakeMemoryResident|[ZE]}...{0x70000003|1879048195}
    rank: symptom
    needs: [several-cards]
    unless: [one-card, fixed-driver, work, loading, loaded]
    cause: The driver ran out of card memory before the log shows any work, and gave no figures. This is probably the
      false error that Intel drivers give when a process sees two cards.

false-zero-free:
  cause: vLLM read no free memory at all at start-up. On XPU it asks Level Zero's extension for usable memory, which
    older drivers, such as compute runtime 26.05, leave at 0 for an idle card. That was reported under a mask, but may
    not depend on one. A card that really is full prints the same.
  remedy: Compare with `crosscard devices`. If the card is idle, move to compute runtime 26.18 or later, or to a vLLM
    that falls back on torch's figure. If it is full, find what holds it with `xpu-smi ps`, and stop that.
  explains: [true-oom]
  signs:
  - says: "Free memory on device {|xpu:#} ({0|0.0|0.00}/# GiB) {|on startup} is less than"
    rank: general
    needs: [intel]
    unless: [fixed-driver]

single-alloc-limit:
  cause: One allocation of 4 GiB or more failed although the card has room. Some cards, such as the Arc A series, limit
    the size of a single allocation.
  remedy: "Keep each tensor under 4 GiB: use a smaller batch or shorter sequences, a 16-bit dtype, or split the tensor.
    `crosscard doctor` rules out the false out-of-memory fault, which looks similar."
  signs:
  - {<<: *torch-oom, figures: room-for-4GiB}
  - says: |
      {ZE_RESULT|UR_RESULT|PI}_ERROR_INVALID_USM_SIZE
      zeMemAlloc...{ERROR_UNSUPPORTED_SIZE|78000009|2013265929}
      allocate memory block with size larger than 4GB

true-oom:
  cause: The card has too little free memory for the request.
  remedy: "Ask for less: a smaller batch, shorter sequences, gradient checkpointing or LoRA; for vLLM, adjust
    `--gpu-memory-utilization` or lower `--max-model-len`. If the trainer and the server share a card, give each its own
    with `crosscard run`."
  explains: [out-of-resources]
  signs:
  - {<<: *torch-oom, figures: full}
  - says: |
      {CUDA|CUDA error:|HIP|Cuda failure|Cuda failure #} out of memory
      {CUDA_ERROR_OUT_OF_MEMORY|OutOfMemoryError: Allocation on device}
      Free memory on device {|*:#} (#/# GiB) {|on startup} is less than
      No available memory for the cache blocks
      larger than the {available KV cache memory|maximum number of tokens that can be stored in KV cache}
      Cannot auto-fit max_model_len: not enough GPU memory
      Not enough memory. Please try to increase --mem-fraction-static
      leave no GPU memory for the KV cache
      Error: The memory capacity is unbalanced
    rank: general
  - &oom-after-work
    says: *bare-oom
    rank: symptom
    needs: [work]
    cause: The driver ran out of card memory after the card had done work, and the log gives no figures. The card is
      probably full.
  - {<<: *oom-after-work, needs: [loaded]}
  - {<<: *oom-after-work, says: "{XPU|DPCPP} out of memory", figures: unclear}

out-of-resources:
  cause: The runtime ran out of something and did not say what. Most often it is card memory, for a batch or model that
    is too large; otherwise host RAM, or a kernel that asks for more than the card has.
  remedy: Watch `xpu-smi stats -d 0` and `free -h` during a run. If the card fills, lower the batch size,
    `--gpu-memory-utilization` or `--max-model-len`. If host RAM fills, or neither does, run `crosscard doctor` and
    `sudo dmesg | crosscard explain`.
  signs:
  - says: |
      {ZE_RESULT|UR_RESULT|PI}_ERROR_OUT_OF_RESOURCES
      VM worker error: -12
    rank: symptom
  - {says: "CL_OUT_OF_{RESOURCES|HOST_MEMORY}", rank: symptom, needs: [intel]}
  - &no-host-memory
    says: "{ZE_RESULT|UR_RESULT|PI}_ERROR_OUT_OF_HOST_MEMORY"
    rank: symptom
    cause: The runtime says that it ran out of host memory. Intel's drivers also say so when a card is overfull, or when
      one allocation is past its limit.
  - {<<: *no-host-memory, says: "{0x70000002|1879048194}", where: [in-level-zero]}

host-ram-mirror:
  cause: Host RAM fills in step with card memory. Compute runtime 26.09 and later can pin a host copy of each allocation
    when a process sees two cards.
  remedy: Show each process one card with `crosscard run --layout mask`, or `--layout worker-mask` for a server on
    several cards. Otherwise use compute runtime 26.05, or Intel's debug keys `NEOReadDebugKeys=1 EnableDeferBacking=0`,
    which Intel discourages in production.
  explains: [host-ram-full, out-of-resources]
  signs:
  - says: "{xe_ttm_tt_populate|xe_gem_prime_export|xe_gem_prime_import|xe_dma_buf_map|xe_dma_buf_pin}"
    needs: [host-killed]
    unless: [one-card]

host-ram-full:
  cause: The host, or the container, ran out of RAM. Errors from the cards or from other processes may follow from that.
  remedy: Watch `free -h` during a run. Offload less to the host, use fewer data-loader workers, or raise the
    container's limit. If RAM falls as card memory fills, `crosscard doctor` tests whether the driver keeps a copy.
  explains: [out-of-resources]
  signs:
  - says: |
      {invoked oom-killer|Out of memory: Kill|page allocation failure: order:0}
      Detected # {oom-kill|oom_kill} event
      {Reason: OOMKilled|OOMKilled: true}
      killed due to {the node running low on memory|memory pressure}
      DefaultCPUAllocator: {can't allocate|not enough} memory
  # Under 1 GiB available, as /proc/meminfo and `free -h` print it.
  - {says: "MemAvailable:", then: '\d{1,6}kb', needs: [error]}
  - {says: "Mem: #Gi", then: '[\d.bkmgi]{1,40}miswap:', needs: [error]}

p2p-corruption:
  cause: Copies from one card to another deliver wrong data. It has been seen with cards behind a PCIe switch.
  remedy: "Keep data off the card-to-card path: `crosscard run --layout mask --transport shm` syncs through host memory
    and verifies the result. `crosscard doctor` compares peer copies. Distrust results of earlier runs that used
    collectives."
  explains: [device-lost]
  signs:
  # Peer copies are checked by users' own scripts, so there is no fixed wording. A count of zero is a pass.
  - says: |
      {peer|p2p|-to-device|-to-card|-to-gpu} {copy|copies|memcpy|transfer|data|check|test|verif}
      -> {xpu|cuda|gpu|dev|device|card}{|:}#
    then: >
      (?:(?!:ok|pass).){0,120}? (?<!\D0)(?<!no)(?<!size)(?<!shape)(?<!type)(?<!version)(?<!device)
      (?: mismatch | corrupt | wrong(?:data|values|bytes) | (?:values|bytes|elements|data)differ
        | (?:checksum|verify|verification):?fail ) (?! [a-z_]{0,12}[:=]?(?:0|none|false) )
  - says: data mismatch {after|in|on} {peer|p2p} {copy|transfer}
    where: [{rivals: "no", before: 2, otherwise: true}]

p2p-unavailable:
  cause: One card cannot open another's memory, as the host has no working peer-to-peer path between them.
  remedy: For weight sync, use `crosscard run --transport shm`, which needs none. For tensor parallelism, set
    `CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD`, `CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD` and
    `CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD` to 4294967296, and `CCL_SYCL_ALLTOALL_TMP_BUF=1`.
  signs:
  - says: |
      zeMemOpenIpcHandle...{INVALID_ARGUMENT|78000004|2013265924}
      ERROR_INVALID_ARGUMENT{|)} {at|in|from} zeMemOpenIpcHandle
      peer access is not supported between these two devices
  - {says: cannot be used for peer-to-peer DMA, rank: warning}

peer-import-refused:
  cause: The driver says that two cards can reach each other's memory, but the kernel refuses to import one card's
    memory into the other. Allocations then fail in a process that sees both.
  remedy: Show each process one card with `crosscard run --layout mask --transport shm`. Where a process must see
    several, use a setting that `crosscard doctor` reports to work, or move to compute runtime 26.22.38646.4 or later.

device-lost:
  cause: A card faulted or hung and the kernel reset it, so the work on it was lost.
  remedy: Restart the job; reboot if `crosscard doctor` finds the card still stuck. If it happens during collectives,
    set `CCL_ZE_CACHE_OPEN_IPC_HANDLES=0`. Newer GuC firmware has helped some users.
    Some drivers also lose a card that is asked for more memory than it has, so watch `xpu-smi stats -d 0`.
  explains: [out-of-resources]
  signs:
  - says: |
      Engine reset{: engine_class|: guc_id| failed}
      {Fault response: Unsuccessful|Timedout job: seqno|Engine memory CAT error|Fence expiration time out i915}
      {Schedule enable|Schedule disable|Pending enable/disable} failed to respond
      Check job timeout: seqno=#, lrc_seqno=#, guc_id=#, not started
      VM job timed out on non-killed execqueue
      {GPU HANG: ecode|GPU HANG detected!|context reset due to GPU hang|GPU has fallen off the bus}
      {Segmentation fault|FATAL: Unexpected page fault} from GPU
  - says: |
      TLB invalidation {timed out|response timed out|fence timeout}
      reset {started|failed (-|request timed out}
      Resetting {chip|rcs#|bcs#|ccs#|vcs#}
      {-submitted job timed out|device coredump has been created}
      Unable to change power state from D3...device inaccessible
    where: [in-the-kernel-driver]
  - says: Xe has declared device...as wedged
    where: [{rivals: "loadfailed:status gucinit", before: 800, after: 800, otherwise: true}]
  - {says: "{ZE_RESULT|UR_RESULT|PI}_ERROR_DEVICE_{LOST|REQUIRES_RESET}", rank: general}
  - {says: "{0x70000001|1879048193|0x70000006|1879048198}", rank: general, where: [in-level-zero]}

xpu-fork:
  cause: A process was forked after its parent had begun to use a card, and the child cannot use one.
  remedy: Start children with `spawn`. For vLLM, set `VLLM_WORKER_MULTIPROC_METHOD=spawn`; for a data loader, pass
    `multiprocessing_context="spawn"`. With `crosscard run`, the server is a process of its own.
  signs:
  - says: Cannot re-initialize {XPU|CUDA} in forked subprocess

no-fp64:
  cause: The code uses float64, which this card cannot compute in. The Arc A series and most integrated GPUs cannot.
  remedy: Cast to float32 before moving a tensor to the card, or do that step on the CPU; NumPy arrays are float64 by
    default. `crosscard devices` names the card.
  optional: true
  signs:
  - says: |
      aspect{|::} fp64 is {not |un}supported
      {Double type is not supported on this platform|FP64 data type is unsupported on current platform}
      {invalid_kernel(uses-fp64-math|requires cl_khr_fp64}
      device does not support {Double (Float64)|fp64|the fp64|float64|double precision}
  - says: Kernel is incompatible with all devices in devs
    where: [{words: float64 fp64 double, before: 600, after: 300}]

no-bf16:
  cause: vLLM refuses bfloat16 on this card. On the Arc A770 it does so because of a known accuracy fault.
  remedy: "Add `--dtype float16` to the server's command in `crosscard run --server`. The trainer can stay in bfloat16:
    the sync casts to the server's dtype."
  signs:
  - says: "{have bfloat16 accuracy known issue|Bfloat16 is only supported on GPUs with compute capability}"

card-not-xe2:
  cause: The kernel is written for newer cards, Xe2 and later, and does not count this one among them. The Arc A series
    and older integrated GPUs are not.
  remedy: Upgrade vLLM's XPU kernels, whose later releases take more cards. On an older card, choose Triton's kernels,
    with `--attention-backend TRITON_ATTN` for vLLM. `crosscard devices` names the card.
  signs:
  - says: |
      Only {XE2|XE2/XE3} * kernel is supported currently
      is only supported on Intel Xe2/Xe3 GPUs
      XPU device architecture does not support flash attention

kernel-not-built:
  cause: This build of vLLM's XPU kernels lacks the attention kernel for the model's head size or options.
  remedy: Upgrade the kernels, or build them with the line that the error gives. Or add `--attention-backend
    TRITON_ATTN` to the server's command in `crosscard run --server`.
  signs:
  - says: |
      {Chunk prefill|Paged decode} kernel {|tuple} not compiled for this configuration
      cutlass kernel is not enabled in this build
    rank: symptom

triton-toolchain:
  cause: Triton cannot build or load its kernels. At run time it needs a C++ compiler, the Python, SYCL and Level Zero
    headers, and `ocloc` or a visible OpenCL platform, all in the build of Triton that matches torch.
  remedy: Install `g++`, `python3-dev`, `libze-dev` and `intel-ocloc`. Unset a stale `ONEAPI_ROOT`, and a `level_zero:`
    selector, which hides OpenCL. Keep only the Triton that came with torch, and delete ~/.triton/cache. `crosscard
    doctor` tries a kernel.
  optional: true
  signs:
  - &no-compiler
    says: Failed to find {C|C++} compiler. Please specify
    remedy: Install `gcc` and `g++`, or name a compiler in `CC` and `CXX`. `crosscard doctor` tries a kernel.
  - {<<: *no-compiler, says: cannot execute cc1plus, where: [building-for-triton]}
  - says: "fatal error: Python.h{: No such file| file not found}"
    where: [building-for-triton]
    remedy: Install the headers of this Python, such as `python3-dev`. `crosscard doctor` tries a kernel.
  # Triton gives ocloc no target for a card that it does not know.
  - says: -spirv_input, -device, , ...non-zero exit
    cause: This Triton does not know the card, so it cannot name a target for `ocloc`.
    remedy: Upgrade torch with the Triton that it asks for, and `intel-ocloc`. `crosscard doctor` tries a kernel.
  - &wrong-triton
    says: |
      cannot import name intel from triton
      No module named triton.{backends|_C.libtriton}.intel
    cause: The Triton that is installed is missing its Intel back end, or does not match torch.
    remedy: Uninstall `triton`, which overwrites the files of `triton-xpu`, and reinstall the `triton-xpu` that torch
      asks for. `crosscard doctor` tries a kernel.
  - {<<: *wrong-triton, says: "cannot import name * from triton{.|(}", needs: [intel]}
  - <<: *wrong-triton
    says: |
      active drivers ([...There should only be one
      {compatible backends for target (xpu)|Cannot find backend for xpu|Cannot find a working triton installation}
      AttributeError: module triton...has no attribute
    rank: symptom
    needs: [intel]
  - says: |
      fatal error: {|*/|*/*/}*{.h|.hpp}{: No such file| file not found}
      {Cannot open include file:|unrecognized command-line option -fsycl|unrecognized command line option -fsycl}
      cannot find -l{sycl|ze_loader|cuda}
      No such file or directory: {ocloc|icpx|g++}
    where: [building-for-triton]
  - says: |
      {sycl headers not found|in find_sycl...AssertionError}
      DLL load failed while importing {__triton_launcher|spirv_utils|arch_utils}
  # Newer releases raise the compiler's output in place of its exit status.
  - says: "{main.cpp:#:#: error:|ld returned 1 exit status|returned non-zero exit status}"
    rank: symptom
    where: [in-tritons-builder]
  - {says: "{TritonLauncher|SpirvUtils|ArchParser} object has no attribute shared_library", rank: symptom}

ccl-transport-init:
  cause: "oneCCL cannot start its transport: it finds no usable libfabric provider, or no MPI."
  remedy: Set `CCL_ATL_TRANSPORT=ofi` and `FI_PROVIDER=tcp`. Unset a stale `FI_PROVIDER_PATH`, `CCL_ROOT` or
    `I_MPI_ROOT`, or point it at the oneCCL in use. For weight sync, `crosscard run --transport shm` needs no oneCCL.
  signs:
  - says: "{failed to initialize ATL|could not initialize any transport library|init_transport: EXCEPTION}"
  - says: |
      {can't find suitable provider|can not open network providers|shm provider is requested as primary provider}
      Fatal error in {MPI|PMPI|internal}_Init
    needs: [oneccl]
  # oneCCL tries each provider in turn, and may find a later one. Of two transports it needs one.
  - says: "{can't create providers for name|can't init provider|fi_getinfo error|could not initialize * api}"
    rank: warning
    where: [{rivals: ccl_info, before: 60, otherwise: true}]
    needs: [oneccl]

ccl-ipc-exchange:
  cause: oneCCL cannot pass memory handles between processes. That needs ptrace permission over the peer, or
    /dev/dri/by-path.
  remedy: In Docker, add `--cap-add SYS_PTRACE` and `-v /dev/dri/by-path:/dev/dri/by-path`. For weight sync, `crosscard
    run --transport shm` needs neither.
  explains: [mask-hides-peer]
  signs:
  - says: sockets ipc_exchange_mode is not supported
    remedy: This oneCCL cannot send or receive with `CCL_ZE_IPC_EXCHANGE=sockets`. Set it to `pidfd` or `drmfd`. For
      weight sync, `crosscard run --transport shm` needs none of them.
  - says: |
      {could not open device directory|device_fd is invalid value|mem_handle_to_fd: invalid fd}
      ze_fd_manager.cpp:# *: {EXCEPTION|condition}
      {pidfd_getfd failed: convert_from_fd|pidfd_open failed: fd|zeMemGetIpcHandle produced invalid fd}
  # torch's CUDA allocator and MPI libraries pass handles with the same system calls.
  - says: pidfd_{getfd|open}...{Operation not permitted|EPERM}
    where: [{words: "ccl_ oneccl: ze_fd_manager", rivals: cuda nccl hip ucx, before: 600}]
  - {says: "exchange_utils.cpp:# *: {EXCEPTION|condition}", rank: symptom}
  - {says: "{pidfd is not supported|Check permissions and /proc/sys/kernel/yama/ptrace_scope}", rank: hang}

ccl-worker-affinity:
  cause: oneCCL cannot pin its worker threads, as the cores that it chose are not among those that the process may use.
  remedy: Set `CCL_WORKER_AFFINITY` to one allowed core for each rank, such as `2,3`, or give the job more cores. For
    weight sync, `crosscard run --transport shm` needs no oneCCL.
  signs:
  - says: |
      error while creating worker thread ...pthread_create returns 22
      {failed to implicitly set workers affinity|unexpected worker affinity length|failed to parse worker affinity}

ccl-buffer-growth:
  cause: oneCCL ran out of card memory for its own buffers, which torch's figures leave out. Before oneCCL 2021.13 they
    can grow with every step.
  remedy: Move to oneCCL 2021.13 or later. If it is already as new, leave it more of the card, with a smaller batch or a
    lower `--gpu-memory-utilization`. For weight sync, `crosscard run --transport shm` needs no oneCCL.
  explains: [true-oom, out-of-resources]
  signs:
  - says: "ze error at *, code: ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"
    rank: symptom
    needs: [work]

ccl-op-unsupported:
  cause: XCCL, or this release of oneCCL, lacks the reduction or the data type that a collective asked for.
  remedy: Reduce with a plain sum and scale the result, in a type of 16 bits or more, or upgrade torch and oneCCL.
    `crosscard doctor` shows their versions.
  signs:
  - says: |
      Cannot use ReduceOp.* with XCCL
      average operation is not supported for the scheduler path
      {not currently supported for XCCL reductions|data type is not supported for XCCL process group}

shm-too-small:
  cause: /dev/shm is too small for the buffers that processes share. Docker's default is 64 MB.
  remedy: Start the container with `--shm-size 8g` or `--ipc host`. The weight sync of `crosscard run` does not use
    /dev/shm, but vLLM, collectives and data loaders do.
  signs:
  - says: |
      {Error while creating shared memory segment|NCCL WARN Call to posix_fallocate failed}
      {/dev/shm|</torch_|shared memory (shm)|shared memory file}...No space left on device
      No space left on device{:|(#):} /{dev/shm|psm_|torch_}
      {Insufficient space in /dev/shm|insufficient shared memory (shm)|workers are out of shared memory}

mask-hides-peer:
  cause: A mask hides a peer's card from a member of an XCCL group, which can hang the first collective.
  remedy: Keep the masks and sync through shared memory with `crosscard run --layout mask --transport shm`, or leave
    every card visible with `crosscard run --layout index`. `crosscard doctor` tests both.
  signs:
  - {says: "{comm_dev_uuids is not sub-vector of node_dev_uuids|narrow device affinity mask}", rank: hang}

no-xpu-backend:
  cause: "The process group cannot take XPU tensors: it was made for gloo or NCCL, or this torch has no XCCL."
  remedy: Pass `backend="xccl"` to `init_process_group`, with an XPU build of torch 2.8 or later, or move the tensors to
    the CPU for gloo. `crosscard doctor` tests a broadcast between the cards.
  optional: true
  signs:
  - says: |
      {No backend type associated with device type xpu|Distributed package doesn't have XCCL built in}
      {Unknown backend|Unknown backend type|Unknown c10d backend type|Invalid backend:} {xccl|ccl}
      ProcessGroupGloo::*: unsupported device type{|:} xpu
      isn't implemented on backend [xpu]
      c10d::* {with arguments from the XPU|with arguments from the AutogradXPU|is not currently implemented for the XPU}
  - {says: Distributed package doesn't have NCCL built in, needs: [intel]}
  - says: "{ProcessGroupNCCL is only supported with GPUs|Tensors must be CUDA and dense}"
    rank: symptom
    needs: [intel]
  - {says: xccl is not enabled in this torch build, rank: warning}

collective-failed:
  cause: A broadcast between two cards failed, hung or delivered wrong data.
  remedy: "Sync weights without a collective: `crosscard run --layout mask --transport shm`. To pursue the fault, attach
    the output of `crosscard doctor --report report.md` to a report for the collective library."

sync-needs-cuda:
  cause: TRL 1.11 and later sync weights through vLLM's NCCL engine, which works on CUDA cards only.
  remedy: Call `crosscard.enable_trl()` before building the trainer, and start both sides with `crosscard run`.
  signs:
  - says: weight-transfer engine, which needs a CUDA device
  - says: "{NCCL only supports CUDA and ROCm backends|Torch not compiled with CUDA enabled}"
    where: [joining-the-server]
  - {says: Found no NVIDIA driver on your system, where: [joining-the-server], needs: [intel]}

sync-routes-missing:
  cause: The server has none of the routes that this trainer syncs weights through, or they are switched off. It was
    started in another way than the trainer's release expects.
  remedy: Start it with `crosscard run`, which sets what a sync needs. Without crosscard, an older TRL needs `trl
    vllm-serve`, and a newer one `vllm serve` with `VLLM_SERVER_DEV_MODE=1` and `--weight-transfer-config`.
  signs:
  - says: |
      {does not expose its development endpoints|does not expose /v1/load_lora_adapter|has no weight-transfer engine}
      Weight transfer not configured
      Not Found for url: ...{/init_communicator|/get_world_size|/update_weights|/init_weight|/collective_rpc}
  - says: "Request failed: 404, "
    then: \{detail:notfound
    where: [{words: init_communicator get_world_size update_named_param weight_update, before: 600}]
  # A client may try a route, and go on without it.
  - says: /{init_communicator|update_named_param|update_weights|init_weight_transfer_engine}{|/} HTTP/1.1 404
    rank: warning

sync-same-device:
  cause: Two members of one collective group, usually the trainer and the server, are on the same card.
  remedy: "Give each its own card: `crosscard run --trainer-cards 0 --server-cards 1` with your two commands."
  signs:
  - says: "{Duplicate GPU detected|Attempting to use the same * device}"

sync-stale-group:
  cause: The server still holds the weight update of an earlier trainer, which ended without closing it.
  remedy: Restart the server. With `crosscard.enable_trl()` and a server started by `crosscard run`, a restarted trainer
    reconnects by itself.
  signs:
  - says: "{Weight update group already initialized|called while a weight update is already active}"
  - says: group name has already been created
    where: [{words: weight_update_group weights_update_group, before: 1500, after: 300}]

sync-bucket-too-small:
  cause: One tensor, usually the embedding, is larger than the bucket that verl sends weights in.
  remedy: Raise `update_weights_bucket_megabytes` above that tensor's size, which in float32 is twice that in bfloat16.
    crosscard's own sync has no such limit; `crosscard bench` times it.
  signs:
  - says: is too large to fit in the bucket

sync-deadlock:
  cause: A collective of the weight sync waited until the watchdog ended it. The ranks may have begun its gathers and
    broadcasts in different orders, or one never joined.
  remedy: Pass every rank's log and the server's to `crosscard explain`, in case one failed first. Otherwise make every
    rank run the whole sync, and finish each gather before a broadcast begins.
  signs:
  - says: Watchdog caught collective operation timeout
    rank: symptom
    where:
    - words: _sync_weight _to_vllm update_named_param inupdate_weight _sync_fsdp broadcast_weight sync_model_weights
      rivals: backward inforward loss it/s s/it
      before: 1000
      after: 3000

sync-name-mismatch:
  cause: The trainer's tensors and the server's do not have the same names. Wrappers such as PEFT, FSDP and
    torch.compile change names.
  remedy: Serve the same model that you train. Merge adapters and strip wrapper prefixes before sending. Current TRL
    does both, so upgrade it, call `crosscard.enable_trl()` and start with `crosscard run`.
  signs:
  - {says: "{no module or parameter named|Attempted to load nested weight}", where: [under-way]}
  - {says: "{weights were not initialized from checkpoint|Unexpected key(s) in state_dict}", where: [in-a-sync]}
  # SGLang prints only the text of the loader's KeyError.
  - {says: "Failed to update parameter online:", then: '\w{1,20}\.[\w.]{1,160}?\.(?:weight|bias)\.thefullweights'}
  - {says: "KeyError:", then: '[\w.]{1,160}?\.(?:weight|bias)', where: [in-a-sync]}
  - {says: "KeyError:", then: '\w{1,60}\.[\w.]{1,120}', where: [in-a-loader, under-way]}
  # Only a trainer has these names, unless the log shows a checkpoint of one being loaded.
  - says: "{no module or parameter named|KeyError:}"
    then: '[\w.]{0,120}? (?:base_model|\.base_layer|\.lora_[ab]\.|_orig_mod|_wrapped_module
      |\.modules_to_save|\.original_module)'
    where: [not-at-start]

sync-shape-mismatch:
  cause: A tensor that the trainer sent has another shape than the server's. The two hold different models or
    vocabularies, or one side is quantised or sharded.
  remedy: Serve the checkpoint that you train; after resizing the embeddings, save the model and serve that. Gather
    sharded weights and dequantise 4-bit ones before sending. With `crosscard.enable_trl()` and `crosscard run`, the
    error names the tensor and both shapes.
  signs:
  - {says: "{Attempted to load weight (|Tried to load weights of size}", where: [under-way]}
  - {says: size mismatch for, where: [in-a-sync]}
  - says: |
      {exceeds dimension size|start out of range (expected to be in range|is invalid for input of size}
      {must match the size of tensor|must match the existing size|doesn't match the broadcast shape}
    where: [in-a-loader, under-way]
  - says: assert {param|self|loaded_weight|expert_data}*{|.*}.{shape|size()|shape[*]} ==
    where: [in-a-loader, under-way, {words: assertionerror, before: 0, after: 1500}]

sync-policy-mismatch:
  cause: Even with equal weights, the server would not compute the trainer's policy. Their configs or tied weights
    differ, the trainer computes with something that is not sent, or the server keeps a copy of old weights.
  remedy: The evidence names the difference, or where to look. Once it is gone, `sync.check(model)` measures the gap. If
    you find no difference, attach `crosscard doctor --report report.md` to a crosscard bug report.

weights-not-finite:
  cause: A weight is a NaN or an infinity in the server's dtype, so the version was refused. The training has diverged,
    or a value is too large for float16.
  remedy: "Look at the loss and the gradient norm, and resume from an earlier checkpoint. If the trainer's values are
    finite, serve in bfloat16. A faulty copy between cards can also spoil a gradient: `crosscard doctor` tests those."

patch-missing:
  cause: Something that crosscard patches, and that a safe sync or the choice of a card rests on, is missing from this
    release of vLLM or TRL, or the plugin was not loaded.
  remedy: Install a release in the range that the evidence gives, or upgrade crosscard. If `VLLM_PLUGINS` is set, add
    `crosscard` to it. Then run `crosscard doctor` again.

bad-usage:
  cause: crosscard refused an argument, a variable, or the way the server was started or is being used.
  remedy: The evidence names the value and the fix. `crosscard run --dry-run` shows a set-up that fits the host.
  raised: symptom
  signs:
  - {says: crosscard.errors.UsageError, rank: symptom}

sync-failed:
  cause: A sync failed, in a way that no other finding accounts for.
  remedy: The evidence holds the error, and its next step. `crosscard doctor` tests a sync on this host, and with
    `--report report.md` writes a bug report.
  raised: relayed
  signs:
  - says: crosscard.errors.ChecksumError
    rank: relayed
    cause: Weights arrived different from those sent, and could not be repaired.
    remedy: Do not generate from this server. `crosscard doctor` tests the copies to and between the cards.
  - says: crosscard.errors.DeadlineError
    rank: relayed
    cause: One side of a sync waited for the other until its deadline.
    remedy: "Read the other side's log with `crosscard explain`: it is stuck, not started, or at another address. If it
      is only slow, raise `timeout`."
  - says: crosscard.errors.PeerLostError
    rank: relayed
    cause: The other side of a sync ended, or gave the sync up.
    remedy: "The cause is in the other side's log: pass both logs to `crosscard explain`, and `dmesg` if that one just
      stops."
  - {says: "crosscard.errors.*Error:", rank: relayed}

probe-failed:
  cause: A probe failed in a way that matches no known fault.
  remedy: The evidence holds the error. `crosscard doctor --report report.md` writes the versions and a minimal
    reproduction for a bug report.
