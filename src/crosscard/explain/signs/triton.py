"""The messages of Triton, and of the compiler that it calls to build its launchers."""

from crosscard.explain.signs.sign import Clue, Sign, near, preceded_by

_COMPILER = "Install `gcc` and `g++`, or name a compiler in `CC` and `CXX`. `crosscard doctor` tries a kernel."
_PYTHON = "Install the headers of this Python, such as `python3-dev`. `crosscard doctor` tries a kernel."
_BUILD = "The Triton that is installed is missing its Intel back end, or does not match torch."
_OLD = "This Triton does not know the card, so it cannot name a target for `ocloc`."
_UPGRADE = "Upgrade torch with the Triton that it asks for, and `intel-ocloc`. `crosscard doctor` tries a kernel."
_REINSTALL = (
    "Uninstall `triton`, which overwrites the files of `triton-xpu`, and reinstall the `triton-xpu` that torch asks "
    "for. `crosscard doctor` tries a kernel."
)

# Compilers print the same for any project.
_BUILDING = near(r"triton | tmp\w{1,12}/?(?:main|cuda_utils)\.c", 1500, 4000)
_HELPER = near(r"triton/?(?:runtime/?build|compiler)\.py | compile_module_from_src | __triton_launcher | spirv_utils")
_MODULES = "__triton_launcher | spirv_utils | arch_utils"
_HEADER = r"\.h(?:pp)? :? (?:nosuchfile|filenotfound)"

SIGNS = (
    Sign("triton-toolchain", "Failed to find C", r"(?:\+\+)?compiler\.pleasespecify", remedy=_COMPILER),
    Sign("triton-toolchain", "fatal error:", "python" + _HEADER, where=_BUILDING, remedy=_PYTHON),
    Sign("triton-toolchain", "fatal error:", r"[\w/]{1,60}" + _HEADER, where=_BUILDING),
    Sign("triton-toolchain", "Cannot open include file:", where=_BUILDING),
    Sign("triton-toolchain", "cannot find -l", r"sycl|ze_loader|cuda", where=_BUILDING),
    Sign("triton-toolchain", "cannot execute cc1plus", where=_BUILDING, remedy=_COMPILER),
    Sign("triton-toolchain", "cannot import name intel from triton", cause=_BUILD, remedy=_REINSTALL),
    Sign("triton-toolchain", "sycl headers not found"),
    Sign("triton-toolchain", "in find_sycl", where=near("assertionerror", 0, 400)),
    Sign("triton-toolchain", "unrecognized command", r"-?lineoption-fsycl", where=_BUILDING),
    Sign("triton-toolchain", "DLL load failed while importing", _MODULES),
    # Triton gives ocloc no target for a card that it does not know.
    Sign("triton-toolchain", "-spirv_input, -device, ,", r".{0,200}? non-zeroexit", cause=_OLD, remedy=_UPGRADE),
    # Newer releases raise the compiler's output in place of its exit status.
    Sign("triton-toolchain", "main.cpp:", r"\d{1,5}:\d{1,4}:error:", where=_HELPER, aftermath=True),
    Sign("triton-toolchain", "ld returned 1 exit status", where=_HELPER, aftermath=True),
    Sign(
        "triton-toolchain",
        "object has no attribute shared_library",
        where=preceded_by("tritonlauncher|spirvutils|archparser", 20),
        aftermath=True,
    ),
    Sign(
        "triton-toolchain",
        "returned non-zero exit status",
        where=_HELPER,
        aftermath=True,
    ),
    Sign("triton-toolchain", "No such file or directory:", r"(?:[\w/]{0,60}/)?(?:ocloc|icpx|g\+\+)", where=_BUILDING),
    Sign(
        "triton-toolchain",
        "cannot import name",
        r"\w{1,60}?fromtriton[.(]",
        needs=Clue.INTEL,
        cause=_BUILD,
        remedy=_REINSTALL,
    ),
    Sign(
        "triton-toolchain",
        "No module named triton.",
        r"(?:backends|_c\.libtriton)\.intel",
        cause=_BUILD,
        remedy=_REINSTALL,
    ),
    *(
        Sign("triton-toolchain", phrase, then, needs=Clue.INTEL, aftermath=True, cause=_BUILD, remedy=_REINSTALL)
        for phrase, then in (
            ("active drivers (", r"\[ .{0,200}? thereshouldonlybeone"),
            ("compatible backends for target (xpu)", ""),
            ("Cannot find backend for xpu", ""),
            ("AttributeError: module triton", r"[\w.]{0,40}? hasnoattribute"),
            ("Cannot find a working triton installation", ""),
        )
    ),
)
