# What marks a line as a failure, where no finding fits. The words are matched as they stand.
real: [
  "Error:", "Error[", "Exception:", "AssertionError", "error: ", "Fatal error", "fatal error", "Fatal Python error",
  "FATAL", "what():", "CCL_ERROR", "*ERROR*", "_RESULT_ERROR_", "PI_ERROR_", "Native API failed", "returned 0x7",
  ": 0x700000", ": 0x780000", "=0x700000", "NCCL WARN Cuda", "NCCL WARN Error", "error while loading shared",
  "ut of memory", "Cannot allocate memory", "No space left on device", "Failed to update parameter online",
  # Aborts, and the crashes of compilers
  "Segmentation fault", "segfault at", "Bus error", "Illegal instruction", "Floating point exception", "Killed",
  "Abort was called", "Assertion `", "Assertion failed", "Check failed:", "panicked at", "double free or corruption",
  "free(): invalid", "malloc(): ", "stack smashing", "nternal compiler error", "Internal Compiler Error", "LLVM ERROR",
  "UNREACHABLE executed", "Caught signal", "BUG: ", "Kernel panic",
  # Watchdogs
  "imed out", "Watchdog caught", "atchdog timeout", "watchdog got stuck", "Timeout (", "blocked for more than",
  "DUE TO TIME LIMIT",
]
# What supervisors say when something else has failed. It is quoted only if there is nothing better.
echoes: [
  "See root cause above", "See stack trace", "ChildFailedError", "EngineDeadError", "RayTaskError", "Executor failed",
  "EngineCore encountered", "WorkerProc initialization failed", "died unexpectedly", "failed (exitcode",
  "KeyboardInterrupt", "ended by signal", "Aborted", "terminate called", "PLEASE submit a bug report", "SIGABRT",
  "SIGSEGV", "SIGKILL", "BAD TERMINATION", "Received sigquit", "No available shared memory broadcast block",
  "A worker died or was killed", "exited with error code", "error: Traceback",
]
# So is a line that a logger marks, as vLLM marks every line of a traceback.
levels: ["ERROR", "CRITICAL"]

# Packages that are often run from a checkout, where the path does not show that they are one.
checkouts: [torch, transformers, trl, peft, verl, openrlhf, deepspeed, ray, unsloth, unsloth_zoo, slime, swift]

# The first whose `error` is in the error's line. Failing that, the first whose `frame` is in "PATH FUNCTION" of the
# innermost frame outside the standard library. Both are regular expressions.
layers:
  disk:
    error: No space left on device|Disk quota exceeded
    probe: "`df -h` shows which file system is full."
  operating system:
    error: '\bKilled\b|exitcode: ?-9\b|[Ss]ignal 9\b|SIGKILL'
    probe: The process was killed from outside. `sudo dmesg | crosscard explain` shows whether RAM ran out.
  host memory:
    error: bad_alloc|\bMemoryError|Cannot allocate memory
    probe: Watch `free -h` during a run. `ulimit -a` shows the limits of the process.
  dynamic loader:
    error: cannot open shared object|undefined symbol|not found \(required by|DLL load failed|or one of its dependencies
    probe: Run it again with `LD_DEBUG=libs` to see which libraries are found, and where. `pip check` finds packages
      built for another torch.
  card memory:
    error: (?i)(xpu|dpcpp) out of memory|out.of.device.memory|0x70000003\b
    probe: The log does not show whether the card was full. Watch `xpu-smi stats -d 0` during a run. `crosscard doctor`
      tests for the false out-of-memory error.
  card selection:
    error: (?i)device (index )?is out of range|invalid device (index|ordinal|id)
    probe: "Run `crosscard devices` in the same environment: a mask hides cards, and numbers the rest from 0."
  network:
    error: (?i)address already in use|EADDRINUSE|connection refused|server can't be reached|waiting for vLLM server
    probe: "`ss -ltnp` shows which process listens on each port. One may be left from an earlier run, or have ended."
  checkpoint:
    error: in loading state_dict for|while deserializing header
    probe: The saved weights are damaged, or do not fit the model that loads them. Compare the two `config.json` files.
  oneCCL:
    error: CCL_ERROR|oneCCL|XCCL|ccl::v1
    probe: Run it again with `CCL_LOG_LEVEL=info`. `crosscard doctor` tests a broadcast between the cards.
  NCCL:
    error: NCCL|\bnccl[A-Z]
    probe: Run it again with `NCCL_DEBUG=INFO`. `crosscard doctor` tests a broadcast between the cards.
  MPI:
    error: Fatal error in (P?MPI|internal)_
    probe: Run it again with `I_MPI_DEBUG=5`. `fi_info` lists providers.
  Triton:
    error: Triton Error|\btriton\.\w+\.|IntelGPUError
    frame: (^|/)triton/
    probe: Delete ~/.triton/cache and run it again with `TRITON_DEBUG=1`.
  torch.compile:
    error: torch\._(dynamo|inductor)\.
    frame: (^|/)torch/_(dynamo|inductor)/
    probe: Run it again with `TORCHDYNAMO_DISABLE=1`, which compiles nothing.
  kernel driver:
    error: '\b(xe|i915) [\da-f]{4}:[\da-f]{2}:'
    probe: "`crosscard devices` shows whether the card still answers, and `crosscard doctor` tests it."
  oneDNN:
    error: could not (create|execute) an? (engine|primitive|memory)|(?i:onednn)
    probe: Run it again with `ONEDNN_VERBOSE=all`. `crosscard doctor` checks for libraries from two releases.
  Intel runtime:
    error: _RESULT_ERROR_|PI_ERROR_|UR (error|backend)|Native API|OpenCL error|sycl::|SYCL|libze_|\bze[A-Z]\w+
    probe: "`crosscard doctor` tries each card alone and with the others, as some drivers fail only with two in view.
      Run it again with `SYCL_UR_TRACE=2` to see the call that fails."
  compiler:
    error: (?i)compiler error|LLVM ERROR|UNREACHABLE executed|backend compiler failed|error. undefined reference to
    probe: The lines around it name the kernel or file. Delete `~/.triton/cache`, and try another release of the
      compiler.
  CUDA:
    error: CUDA (driver )?error|CUBLAS_|cuDNN
    probe: Run it again with `CUDA_LAUNCH_BLOCKING=1`, and check `nvidia-smi`.
  torch.distributed:
    error: '\bc10d\b|Dist(Store|Network|Backend)Error|TCPStore|\b[Gg]loo\b'
    frame: (^|/)torch/distributed/(?!elastic|run|launch)
    probe: "Another rank has often failed first: pass every rank's log to `crosscard explain`. Then run it again with
      `TORCH_DISTRIBUTED_DEBUG=DETAIL`."
  Python packages:
    error: ModuleNotFoundError|ImportError
    probe: "`pip check` finds packages that are missing or do not match."
  native code:
    error: '[Ss]eg(mentation )?fault|Illegal instruction|Bus error|core dumped|SIG(SEGV|ABRT|BUS)|code: ?-(6|7|11)\b'
    probe: Run it again with `PYTHONFAULTHANDLER=1` for a traceback. `sudo dmesg` names the library. After a bus error,
      see whether `df -h /dev/shm` shows it full.
  weight loader:
    frame: (^|/)(vllm|sglang)/.* (\w*weight_loader\w*|load_weights|_load_module|_load_param)$
    probe: Start the server on this checkpoint with no trainer. If it fails there too, its `config.json` does not fit
      the weights or this release of the server.
  vLLM:
    error: Worker proc \S+ died|Engine core init|EngineCore (failed|encountered)|EngineDeadError
    frame: (^|/)vllm(_xpu_kernels)?/
    probe: Read the server's own log from its start, or run it again with `VLLM_LOGGING_LEVEL=DEBUG`. If a worker just
      vanished, try `sudo dmesg | crosscard explain`.
  SGLang:
    error: Received sigquit|Failed to update parameter online
    frame: (^|/)sglang/
    probe: Read the server's own log from its start, or run it again with `--log-level debug`.
  # The rest are named by the frame alone.
  package: # Shown as the package's own name.
    probe: That package raised it, and the traceback shows who called it. `pip check` finds versions that do not match.
  the program:
    probe: It was raised outside the installed packages, at the traceback's last frame. To rule the host out, run
      `crosscard doctor`.
  unknown:
    probe: The log does not show what raised it. Pass the whole log of every process, captured with `2>&1`, and the
      output of `sudo dmesg`.
