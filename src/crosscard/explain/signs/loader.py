"""The dynamic loader's messages. They mean something only where they name one of Intel's libraries."""

from crosscard.explain.signs.sign import Clue, Sign, near, preceded_by

_ONEAPI = (
    r"lib(?:sycl|ur_loader|ccl|umf|mkl_|pti|xpti|svml|imf|intlc|irng|torch_xpu|c10_xpu|torch-xpu|intel-ext-pt-gpu)"
)
_FILE = r"[\w+-]{0,30} \.so [\d.]{0,12}"
_MISSING = ": cannot open shared object"

_ABSENT = (
    "A library asks for a oneAPI runtime library that is not there: it was built for another oneAPI release than the "
    "one installed, or the runtime is missing."
)
_MATCH = (
    "Install torch, Triton and vLLM's kernels for one oneAPI release, with the runtime packages that torch asks for, "
    "and delete ~/.triton/cache. Only a build that comes without them needs that release's `setvars.sh`. Then check "
    "with `crosscard doctor`."
)
_DRIVER = "Install the Level Zero loader (`libze1`) and Intel's compute runtime, then check with `crosscard devices`."
_OLD_LOADER = "The Level Zero loader is older than its caller. Upgrade `libze1`, then check with `crosscard doctor`."
_OLD_CXX = "An old libstdc++, usually conda's, shadows the one that Intel's libraries were built for."
_NEW_CXX = "Upgrade or remove the environment's `libstdcxx-ng`, then check with `crosscard doctor`."

SIGNS = (
    Sign("runtime-lib-clash", "version LIBUR_LOADER_", r"[\d.]{1,8} (?:notfound|notdefined)"),
    Sign(
        "runtime-lib-clash", "undefined symbol:", r"ur[a-z]{1,80},versionlibur_ | _z[a-z]{1,4}\d{1,2}(?:sycl|cl4|ccl)"
    ),
    Sign("runtime-lib-clash", "undefined symbol:", r"zes?(?:init|driver|device|command|mem|rtas)", remedy=_OLD_LOADER),
    Sign(
        "runtime-lib-clash",
        ": undefined symbol:",
        "(?!ijit)",
        where=preceded_by(rf"(?:{_ONEAPI}|libur_adapter_level_zero|libze_|libigc|libigdgmm) {_FILE}"),
    ),
    Sign("runtime-lib-clash", ": version", r"[\w.]{1,40} notfound", where=preceded_by(_ONEAPI + _FILE)),
    Sign("runtime-lib-clash", "version OPENCL_", rf"[\d.]{{1,4}} notfound\(requiredby [^)]{{0,200}}? {_ONEAPI}"),
    Sign(
        "runtime-lib-clash",
        "not found (required by",
        rf"[^)]{{0,200}}? (?:{_ONEAPI}|libze_|libur_|libigc)",
        where=preceded_by(r"(?:glibcxx|cxxabi)_[\d.]{1,10}"),
        cause=_OLD_CXX,
        remedy=_NEW_CXX,
    ),
    Sign("runtime-lib-clash", _MISSING, where=preceded_by(_ONEAPI + _FILE), cause=_ABSENT, remedy=_MATCH),
    Sign(
        "runtime-lib-clash",
        _MISSING,
        where=preceded_by(r"libmpi(?:cxx|fort)?\.so\.12 | libfabric\.so\.1 | libtbb\.so\.12 | libdnnl\.so\.3"),
        needs=Clue.INTEL,
        cause=_ABSENT,
        remedy=_MATCH,
    ),
    Sign(
        "runtime-lib-clash",
        ".dll or one of its dependencies",
        where=near(r"c10_xpu | torch_xpu | sycl | intel-ext-pt-gpu", 40),
        cause=_ABSENT,
        remedy=_MATCH,
    ),
    Sign(
        "no-device",
        _MISSING,
        where=preceded_by(rf"lib(?:ze_loader|ze_intel_gpu(?!_legacy)|igc|igdfcl|igdgmm) {_FILE}"),
        warning=True,
        remedy=_DRIVER,
    ),
)
