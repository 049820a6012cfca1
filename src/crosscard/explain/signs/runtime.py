"""The messages of Intel's compute runtime, Level Zero, Unified Runtime, SYCL and torch's device layer."""

from collections.abc import Iterator

from crosscard.explain import memory
from crosscard.explain.passages import LOOKBEHIND
from crosscard.explain.signs.kernel import BAR
from crosscard.explain.signs.sign import Clue, Sign, near, preceded_by, unless

_NODE = (
    "Join the `render` group and log in again. In Docker, pass `--device /dev/dri` and `--group-add` with that "
    "group's number. Then check with `crosscard devices`."
)
_BUILD = "This torch was built without XPU support. Install an XPU build, then check with `crosscard doctor`."
_OLD_RUNTIME = "The compute runtime does not know this card. Upgrade it, then check with `crosscard devices`."
_FILTER = "`SYCL_DEVICE_FILTER` is malformed. `ONEAPI_DEVICE_SELECTOR` has replaced it."
_HOST_MEMORY = (
    "The runtime says that it ran out of host memory. Intel's drivers also say so when a card is overfull, or when "
    "one allocation is past its limit."
)

_DISCRETE = r".{0,40}? (?: arc\(tm\)(?:pro)?[ab]\d | datacenter | \[0x(?:56|e2|0bd) )"
_INTEGRATED = r"intel\(r\) (?: u?hdgraphics | iris | arc\(tm\)(?:graphics|1[34]0[tv]) )"
# As a script prints it, or as Python's prompt does.
_NONE_SEEN = r"(?:is_available|device_count)\(\) (?: \)?false | (?:[:=]{1,2}|->)(?:false|0(?!\d)) )"
_CARD = r"(?:xpu|cuda|gpu|dev|device|card):?\d"
# Peer copies are checked by users' own scripts, so there is no fixed wording. A count of zero is a pass.
_WRONG_DATA = r"""(?:(?!:ok|pass).){0,120}? (?<!\D0)(?<!no)(?<!size)(?<!shape)(?<!type)(?<!version)(?<!device)
    (?: mismatch | corrupt | wrong(?:data|values|bytes) | (?:values|bytes|elements|data)differ
      | (?:checksum|verify|verification):?fail )
    (?! [a-z_]{0,12}[:=]?(?:0|none|false) )"""
_COPY = r"(?:-to-peer)?(?:mem)?(?:copy|copies|cpy|transfer|data|check|test|verif)"

# Vulkan, ROCm and CUDA have codes of the same names.
_INTEL_CODE = preceded_by(r"(?:ze|ur)_result | pi", 12)
_INTEL_CALL = near(r"\[ze\] | ze(?:mem|command|event|context|fence|kernel|module|device) | level[_-]?zero | l0", 160)
# hwloc looks for cards on any host, for MPI and others.
_NOT_HWLOC = unless(near("hwloc", 60))


def _result(meaning: str | Clue, name: str, number: int | None = None, cause: str | None = None) -> Iterator[Sign]:
    """A result code: by the name that Level Zero and the layers above it share, and by Level Zero's number."""
    yield Sign(meaning, "_ERROR_", name, where=_INTEL_CODE, cause=cause)
    if number:
        yield Sign(meaning, f"{number >> 8:x}", f"{number & 255:02x}", where=_INTEL_CALL, cause=cause)
        yield Sign(meaning, str(number // 100), f"{number % 100:02}", where=_INTEL_CALL, cause=cause)


SIGNS = (
    # The other result codes name no cause. `layers` reports them as errors of the runtime.
    *_result("device-lost", "device_lost", 0x70000001),
    *_result("device-lost", "device_requires_reset", 0x70000006),
    *_result(Clue.BARE_OOM, "out_of_device_memory", 0x70000003),
    *_result(Clue.BARE_OOM, "mem_object_allocation_failure"),
    *_result("out-of-resources", "out_of_resources"),
    *_result("out-of-resources", "out_of_host_memory", 0x70000002, _HOST_MEMORY),
    *_result("single-alloc-limit", "invalid_usm_size"),
    Sign("out-of-resources", "CL_OUT_OF_", "resources|host_memory", needs=Clue.INTEL),
    Sign("single-alloc-limit", "zeMemAlloc", r".{0,120}? (?:error_unsupported_size|78000009|2013265929)"),
    Sign("single-alloc-limit", "allocate memory block with size larger than 4GB"),
    Sign("p2p-unavailable", "zeMemOpenIpcHandle", r".{0,80}? (?:invalid_argument|78000004|2013265924)"),
    Sign("p2p-unavailable", "ERROR_INVALID_ARGUMENT", r"\)?(?:at|in|from)zememopenipchandle"),
    Sign("p2p-unavailable", "peer access is not supported between these two devices"),
    Sign("device-lost", "Segmentation fault from GPU at"),
    Sign("device-lost", "FATAL: Unexpected page fault from GPU"),
    Sign("driver-crash", "Abort was called at", r"\d{1,6}lineinfile", aftermath=True),
    Sign("bad-selector", "Error parsing selector string", r"(?:.{0,120}? toomanycolons)?"),
    Sign("bad-selector", "Too many colons (:)", r"(?! in | for | found | online )"),
    Sign("bad-selector", "ONEAPI_DEVICE_SELECTOR", r"parsingerror | pre-filterwithillegal | environmentvariable:value"),
    Sign("bad-selector", "Incomplete selector!"),
    Sign("bad-selector", "missing backend, format of filter"),
    Sign("bad-selector", "error parsing", r"devicenumber: | (?:sub-){1,2}deviceindex:"),
    Sign("bad-selector", "sub-device", r"scanonlyberequested | cantberequestedbynumber | ssupportedatthistime"),
    Sign("bad-selector", "negative(discarding) filters must appear after"),
    Sign("bad-selector", "Invalid device filter:", r".{0,120}? possiblebackendvalues", cause=_FILTER),
    Sign("no-device", "Resizable BAR not detected", warning=True, remedy=BAR),
    Sign("no-device", "FATAL: Unknown device: deviceId", warning=True, remedy=_OLD_RUNTIME),
    Sign("no-device", "/dev/dri", r"(?!/by-path) .{0,24}? (?:permissiondenied|nosuchfile)", warning=True, remedy=_NODE),
    Sign("no-device", "Permission denied: /dev/dri/", warning=True, remedy=_NODE),
    Sign("no-device", "Torch not compiled with XPU enabled", remedy=_BUILD),
    Sign("no-device", "PyTorch", r"wascompiledwithoutxpusupport | isnotlinkedwithsupportforxpu", remedy=_BUILD),
    Sign("no-device", "device count is zero", where=preceded_by("xpu|dpcpp", 5), warning=True),
    Sign("no-device", "devices should be greater than zero", where=preceded_by("numberof(?:xpu|dpcpp)", 13)),
    Sign("no-device", "found 0 SYCL devices", warning=True),
    Sign("no-device", "No platforms found - run with --verbose", warning=True),
    Sign("no-device", "Level Zero Initialization Error", warning=True),
    # Every build of torch can say this, and it is news only from one for XPU.
    Sign("no-device", "XPU available: False", where=near(r"\+xpu", 3000, 3000), warning=True),
    Sign("no-device", "Failed to initialize XPU devices", warning=True),
    Sign(
        "no-device",
        "zeInit",
        r".{0,40}? (?:result_error_uninitialized|78000001|2013265921)",
        where=_NOT_HWLOC,
        warning=True,
    ),
    Sign("no-device", "No XPU devices", r"(?:are|were)?(?:available|found)"),
    Sign("no-device", "ZE_LOADER_DEBUG_TRACE:0 Drivers Discovered", warning=True),
    Sign("no-device", "CL_PLATFORM_NOT_FOUND_KHR", needs=Clue.INTEL, warning=True),
    Sign("no-device", "No device discovered", warning=True),
    Sign("no-device", "xpu.", _NONE_SEEN, warning=True),
    Sign("no-device", "you might not have an XPU device"),
    Sign("no-device", "index is out of range. It must be in [0, 0)"),
    Sign("no-device", "total number of device is 0"),
    # On an Intel host, that is a program written for CUDA.
    Sign("no-device", "No CUDA GPUs are available", where=unless(near(r"\+xpu|xpu:\d|level_zero", LOOKBEHIND, 4000))),
    Sign("no-device", "No device of requested type"),
    Sign("no-device", "Failed to infer device type", aftermath=True),
    Sign("igpu-selected", "The device (", rf"(?!{_DISCRETE}) intel.{{1,60}}? doesn(?:o)?tsupportqueryingtheavailable"),
    Sign("igpu-selected", "Build program log for", _INTEGRATED, needs=Clue.DISCRETE, aftermath=True),
    Sign("no-fp64", "aspect", r"(?:::)?fp64is(?:not|un)supported"),
    Sign("no-fp64", "Double type is not supported on this platform"),
    Sign("no-fp64", "FP64 data type is unsupported on current platform"),
    Sign("no-fp64", "invalid_kernel(uses-fp64-math"),
    Sign("no-fp64", "requires cl_khr_fp64"),
    Sign("no-fp64", "device does not support", r"double\(float64\) | (?:the)?(?:fp64|float64|doubleprecision)"),
    Sign("no-fp64", "Kernel is incompatible with all devices in devs", where=near("float64|fp64|double", 600, 300)),
    Sign(Clue.XPU_OOM, "XPU out of memory", memory.MESSAGE),
    Sign(Clue.XPU_OOM, "DPCPP out of memory", memory.MESSAGE),
    Sign(Clue.BARE_OOM, "Allocation is out of device memory"),
    Sign("true-oom", "CUDA out of memory"),
    Sign("true-oom", "CUDA error: out of memory"),
    Sign("true-oom", "Cuda failure", r"\d?outofmemory"),
    Sign("true-oom", "CUDA_ERROR_OUT_OF_MEMORY"),
    Sign("true-oom", "Allocation on device", where=near("outofmemoryerror", 200)),
    Sign("true-oom", "HIP out of memory"),
    Sign("p2p-corruption", "peer", _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "p2p", _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "-to-", r"(?:device|card|gpu)" + _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "->", _CARD + _WRONG_DATA),
    Sign("p2p-corruption", "mismatch", rf"(?<!nomismatch)(?<!\D0mismatch)(?:es)?(?:after|in|on)(?:peer|p2p){_COPY}"),
)
