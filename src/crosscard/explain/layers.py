"""For a failure with no certain cause: the first real error, the layer that raised it, and what to run next."""

import re

import msgspec

from crosscard.explain.passages import Passage, flatten

_ERROR = re.compile(
    r"""(?<!raise\ )(?<!except\ ) \b (?: [A-Z]\w{0,60} (?:Error|Exception|Missing|OutOfResources) | Exception | Error )
        (?: : | \[ | (?<=\w{3}Error)(?<!OSError) (?![\w(),.'"`]) )
      | CCL_ERROR | \*ERROR\* | _RESULT_ERROR_ | \bPI_ERROR_ | what\(\): | NCCL\ WARN\ (?:Cuda|Error) | \berror:\s
      | [Ff]atal\ (?:Python\ )?error | Native\ API\ failed | error\ while\ loading\ shared | [Oo]ut\ of\ memory
      | Segmentation\ fault | Bus\ error | Illegal\ instruction | \bKilled\b | segfault\ at | \b[Tt]imed\ out
      | KeyboardInterrupt | died\ unexpectedly | failed\ \(exitcode | Aborted\ \(core | ended\ by\ signal
      | \bze[A-Z]\w{1,60}.{0,120}?\b0x7[08]0[0-2]00[\da-f]{2}\b | \bERROR\b""",
    re.VERBOSE,
)
# Each of those has one of these, which are far quicker to look for.
_ERROR_WORDS = (
    *("rror", "ERROR", "Exception", "Missing", "OutOfRes", "what()", "API failed", "NCCL WARN", "of memory", "Killed"),
    *("0x700", "0x780"),
    *("n fault", "segfault", "Illegal", "imed out", "Interrupt", "died", "exitcode", "Aborted (", "by signal"),
)
# What supervisors say when something else has failed. These are quoted only if there is nothing better.
_ECHO = re.compile(
    r"See root cause above|See stack trace|ChildFailedError|EngineDeadError|RayTaskError|Executor failed|Aborted"
    r"|EngineCore encountered"
    r"|WorkerProc initialization failed|died unexpectedly|failed \(exitcode|KeyboardInterrupt|ended by signal"
)
_HARMLESS = re.compile(r"Warning\b|WARNING|\bINFO\b|\bDEBUG\b|CCL_WARN")
_FRAME_BYTES = 500
_QUOTE_CHARS = 600

_DOCTOR = "`crosscard doctor` tests the cards, the driver and a sync."
# The first that matches the flat error wins; failing that, the one that matches last in the frames above it.
_LAYERS = tuple(
    (layer, re.compile(pattern.encode(), re.VERBOSE), probe)
    for layer, pattern, probe in (
        (
            "host memory",
            r"outofmemory:kill | oom-kill | ^killed | \dkilled | exitcode:-9 | signal9 | defaultcpuallocator"
            r"| bad_alloc | (?<!of)memoryerror | cannotallocatememory | lowonmemory",
            "`sudo dmesg | crosscard explain` shows whether the kernel killed it, and whether the driver held the RAM. "
            "Watch `free -h` during a run.",
        ),
        ("shared memory", r"buserror | exitcode:-7", "`df -h /dev/shm` shows whether it is full. Docker gives 64 MB."),
        (
            "dynamic loader",
            r"cannotopensharedobject | undefinedsymbol | notfound\(requiredby | dllloadfailed | \.dlloroneof",
            "Run it again with `LD_DEBUG=libs` to see which libraries are found, and where. `pip check` finds "
            "packages built for another torch.",
        ),
        (
            "card memory",
            r"xpuoutofmemory | out_of_device_memory | outofdevicememory | 0x70000003",
            "The log does not show whether the card was full. Watch `xpu-smi stats -d 0` during a run. `crosscard "
            "doctor` tests for the false out-of-memory error.",
        ),
        (
            "card selection",
            r"deviceindexisoutofrange | deviceisoutofrange | invaliddevice(?:index|ordinal|id)"
            r"| numberof(?:visible|available)(?:xpu|gpu) | exceedsavailablegpus",
            "Run `crosscard devices` in the same environment: a mask hides cards, and numbers the rest from 0.",
        ),
        (
            "network",
            r"addressalreadyinuse | eaddrinuse",
            "`ss -ltnp` names the process that holds the port, which is often left from an earlier run.",
        ),
        (
            "oneCCL",
            r"ccl_error | oneccl | xccl",
            "Run it again with `CCL_LOG_LEVEL=info`. `crosscard doctor` tests a broadcast between the cards.",
        ),
        (
            "NCCL",
            r"nccl",
            "Run it again with `NCCL_DEBUG=INFO`. `crosscard doctor` tests a broadcast between the cards.",
        ),
        (
            "MPI",
            r"mpi_init | internal_init | fi_getinfo",
            "Run it again with `I_MPI_DEBUG=5`. `fi_info` lists providers.",
        ),
        (
            "Triton",
            r"triton(?:error|[./]|missing) | intelgpuerror | outofresource: | inductor",
            "Delete ~/.triton/cache and run it again with `TRITON_DEBUG=1`. To do without compiled kernels, give vLLM "
            "`--enforce-eager`.",
        ),
        (
            "kernel driver",
            r"(?:xe|i915)[\da-f]{4}:[\da-f]{2}: | \*error\*",
            "`crosscard devices` shows whether the card still answers, and `crosscard doctor` tests it.",
        ),
        (
            "oneDNN",
            r"couldnot(?:create|execute)an?(?:engine|primitive|memory) | onednn",
            "Run it again with `ONEDNN_VERBOSE=all`. `crosscard doctor` checks for libraries from two releases.",
        ),
        (
            "Intel runtime",
            r"result_error_ | pi_error_ | urerror | urbackend | nativeapi | openclerror | level_?zero | sycl | libze_"
            r"| backendcompilerfailedbuild | undefinedreferenceto__ | 0x7[08]0[0-2]00",
            "`crosscard doctor` tries each card alone and with the others, as some drivers fail only with two in view. "
            "Run it again with `SYCL_UR_TRACE=2` to see the call that fails.",
        ),
        (
            "torch.distributed",
            r"c10d | dist(?:store|network|backend)error | tcpstore | gloo"
            r"| torch[/.]distributed(?![/.](?:elastic|run|launch))",
            "Another rank has often failed first: pass every rank's log to `crosscard explain`. Then run it again with "
            "`TORCH_DISTRIBUTED_DEBUG=DETAIL`.",
        ),
        ("CUDA", r"cudaerror | cublas | cudnn", "Run it again with `CUDA_LAUNCH_BLOCKING=1`, and check `nvidia-smi`."),
        (
            "Python packages",
            r"modulenotfounderror | importerror",
            "`pip check` finds packages that are missing or do not match.",
        ),
        (
            "weight loader",
            r"weight_loader | load_weights | nomoduleorparameternamed | toloadweight | load_state_dict | params_dict",
            "Try `vllm serve` on this checkpoint with no trainer. If it fails there too, the checkpoint does not fit "
            "its config or this server's version.",
        ),
        (
            "vLLM",
            r"vllm/ | vllmworker | enginecore | vllmserver",
            "Read the server's own log from its start, or run it again with `VLLM_LOGGING_LEVEL=DEBUG`. If a worker "
            "just vanished, try `sudo dmesg | crosscard explain`.",
        ),
        (
            "native code",
            r"segmentationfault | segfault | illegalinstruction | coredumped | exitcode:-(?:6|11) | signal(?:6|11)",
            "Run it again with `PYTHONFAULTHANDLER=1` for a traceback. `sudo dmesg` names the library.",
        ),
        ("torch", r"torch/(?!distributed) | torch\.\w | aten::", _DOCTOR),
    )
)
_SCRIPT = (
    "the program",
    "The error does not come from a layer that crosscard knows. To rule the host out, run `crosscard doctor`.",
)
_FRAME = re.compile(rb"(?:file|\.\.\.)(?=[\w:./<+-]{1,300}(?:,line|\.py:)\d)")


class Unexplained(msgspec.Struct, frozen=True):
    """An error that matches no finding: the layer that raised it, and what to try next."""

    layer: str
    error: str
    """Text from the log. Escape it before showing it."""
    probe: str


class FirstError:
    """The first error that the run did not get past, or failing that the first of all."""

    def __init__(self) -> None:
        self.found: Unexplained | None = None
        self._position = -1
        self.weight = 0
        """As `_weigh` gives it, or 0 while there is no error."""

    def read(self, passage: Passage, last_work: int) -> None:
        if self.weight == 2 and self._position > last_work:
            return
        words = [word for word in _ERROR_WORDS if word in passage.block]
        for number, line in enumerate(passage.block.split("\n") if words else ()):
            if not any(word in line for word in words) or not (weighed := _weigh(line)):
                continue
            weight, column = weighed
            start = passage.line_start(number)
            position = passage.offset + start
            if weight > self.weight or (weight == self.weight and self._position < last_work < position):
                error = line[max(0, column - _QUOTE_CHARS // 3) :][:_QUOTE_CHARS].strip()
                layer, probe = _layer(flatten(error), passage.before(start, _FRAME_BYTES))
                self.found, self._position, self.weight = Unexplained(layer, error, probe), position, weight


def _weigh(line: str) -> tuple[int, int] | None:
    """2 for an error and 1 for an echo of one, with its column."""
    matches = list(_ERROR.finditer(line))
    if not matches or _HARMLESS.search(line, 0, matches[0].start()):
        return None
    real = [match for match in matches if match[0] != "ERROR"]  # vLLM puts this level on every line of a traceback
    return 2 if real and not _ECHO.search(line) else 1, (real or matches)[0].start()


def _layer(error: bytes, above: bytes) -> tuple[str, str]:
    frames = _FRAME.split(above)
    for text in (error, frames[-1] if len(frames) > 1 else b""):
        for layer, pattern, probe in _LAYERS:
            if pattern.search(text):
                return layer, probe
    return _SCRIPT
