"""The messages that `explain` knows, and what each means.

A sign starts with a phrase, written as its source prints it. `then` is a regular expression over the flat text that
follows (see `passages`): lower case, no quotes, and its own spaces are ignored. Every repeat in it must be bounded.
"""

import re
from enum import Enum, auto

from crosscard.doctor.explain.passages import flatten


class Clue(Enum):
    """A message that is no finding by itself, and decides what others mean."""

    WORK = auto()
    STALL = auto()
    SCRIPT_ERROR = auto()
    ONE_CARD = auto()
    XPU_OOM = auto()
    BARE_OOM = auto()
    HOST_OOM = auto()
    XE_HOST_PAGES = auto()


class Sign:
    def __init__(
        self, meaning: str | Clue, phrase: str, then: str = "", *, warning: bool = False, remedy: str | None = None
    ) -> None:
        self.meaning = meaning
        """A finding's id, or a clue."""
        self.warning = warning
        """Whether runs can print this and go on unharmed."""
        self.remedy = remedy
        self.phrase = flatten(phrase)
        self.pattern = re.compile(re.escape(self.phrase) + f"(?:{then})".encode(), re.VERBOSE)


def _after(*words: str) -> str:
    """Matches where the flat text so far ends in one of `words`."""
    return "(?:" + "|".join(f"(?<={word})" for word in words) + ")"


_ONEAPI = r"(?:sycl|ur_loader|ur_adapter_level_zero|ccl|umf|mkl_|pti_|torch_xpu|c10_xpu)"
_DISCRETE = r".{0,40}? (?: arc\(tm\)(?:pro)?[ab]\d | datacenter | \[0x(?:56|e2|0bd) )"
_CARD = r"(?:xpu|cuda|gpu|dev|device|card):?\d"
# Peer copies are checked by users' own scripts, so there is no fixed wording. A count of zero is a pass.
_WRONG_DATA = r"""(?:(?!:ok|pass).){0,120}? (?<!\D0)(?<!no)(?<!size)(?<!shape)(?<!type)(?<!version)
    (?: mismatch | corrupt | wrong(?:data|values|bytes) | (?:values|bytes|elements|data)differ
      | (?:checksum|verify|verification):?fail )
    (?! [a-z_]{0,12}[:=]?(?:0|none|false) )"""
_COPY = r"(?:-to-peer)?(?:mem)?(?:copy|copies|cpy|transfer|data|check|test|verif)"
_SCRIPT_ERRORS = ("value", "key", "type", "attribute", "index", "name", "division", "notfound", "assertion")

_BAR = "Turn on Resizable BAR and Above 4G Decoding in the firmware set-up, then check with `crosscard devices`."
_LOADER = "Install the Level Zero loader (`libze1`) and Intel's compute runtime, then check with `crosscard devices`."
_NODE = (
    "Join the `render` group and log in again. In Docker, pass `--device /dev/dri` and `--group-add` with that "
    "group's number. Then check with `crosscard devices`."
)
_BUILD = "This torch was built without XPU support. Install an XPU build, then check with `crosscard doctor`."

# Where several signs of one finding are seen, the first with a remedy of its own supplies it.
SIGNS = (
    Sign("runtime-lib-clash", "version LIBUR_LOADER_", r"[\d.]{1,8} (?:notfound|notdefined)"),
    Sign("runtime-lib-clash", ": undefined symbol:", r"ur[a-z]{1,80},versionlibur_ | _znk?\d{1,2}(?:sycl|ccl)"),
    Sign("runtime-lib-clash", ": undefined symbol:", _after(*(f"libsycl.so.{n}:undefinedsymbol:" for n in "789"))),
    Sign("runtime-lib-clash", "/oneapi/", rf"[\w./-]{{0,80}}? lib{_ONEAPI}[\w.]{{1,30}}:(?:undefinedsymbol|version)"),
    Sign("bad-selector", "Error parsing selector string", r"(?:.{0,120}? toomanycolons)?"),
    Sign("bad-selector", "Too many colons (:)", r"(?! in | for | found | online )"),
    Sign("bad-selector", "ONEAPI_DEVICE_SELECTOR parsing error"),
    Sign("bad-selector", "Incomplete selector!"),
    Sign("bad-selector", "error parsing", r"devicenumber: | (?:sub-){1,2}deviceindex:"),
    Sign("bad-selector", "sub-device", r"scanonlyberequested | cantberequestedbynumber | ssupportedatthistime"),
    Sign("bad-selector", "negative(discarding) filters must appear after"),
    Sign("no-device", "Resizable BAR not detected", warning=True, remedy=_BAR),
    Sign("no-device", "libze_loader.so", r"[\d.]{0,10}:cannotopensharedobject", warning=True, remedy=_LOADER),
    Sign("no-device", "/dev/dri/renderD", r"\d{3} .{0,12}? permissiondenied", warning=True, remedy=_NODE),
    Sign("no-device", "Permission denied: /dev/dri/", warning=True, remedy=_NODE),
    Sign("no-device", "Torch not compiled with XPU enabled", remedy=_BUILD),
    Sign("no-device", "XPU device count is zero", warning=True),
    Sign("no-device", "zeInit", r".{0,40}? (?:ze_result_error_uninitialized|78000001|2013265921)", warning=True),
    Sign("no-device", "devices are available", _after("noxpudevicesareavailable")),
    Sign("no-device", "No CUDA GPUs are available"),
    Sign("no-device", "No device of requested type"),
    Sign("no-device", "Failed to infer device type"),
    Sign("igpu-selected", "The device (", rf"(?!{_DISCRETE}) intel.{{1,60}}? doesn(?:o)?tsupportqueryingtheavailable"),
    Sign("single-alloc-limit", "allocate memory block with size larger than 4GB"),
    Sign("single-alloc-limit", "zeMemAllocDevice", r".{0,80}? ze_result_error_unsupported_size"),
    Sign("true-oom", "CUDA out of memory"),
    Sign("true-oom", "CUDA error: out of memory"),
    Sign("true-oom", "GiB) on startup is less than"),
    Sign("true-oom", "No available memory for the cache blocks"),
    Sign("true-oom", "larger than the", r"availablekvcachememory | maximumnumberoftokensthatcanbestoredinkvcache"),
    Sign("p2p-corruption", "peer", _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "p2p", _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "-to-", r"(?:device|card|gpu)" + _COPY + _WRONG_DATA),
    Sign("p2p-corruption", "->", _CARD + _WRONG_DATA),
    Sign("p2p-corruption", "mismatch", rf"(?<!nomismatch)(?<!\D0mismatch)(?:es)?(?:after|in|on)(?:peer|p2p){_COPY}"),
    Sign("p2p-unavailable", "zeMemOpenIpcHandle", r".{0,80}? (?:invalid_argument|78000004|2013265924)"),
    Sign("p2p-unavailable", "cannot be used for peer-to-peer DMA", warning=True),
    Sign("p2p-unavailable", "peer access is not supported between these two devices"),
    Sign("device-lost", "_ERROR_DEVICE_", r"lost|requires_reset"),
    Sign("device-lost", "Engine reset", r":engine_class | :guc_id"),
    Sign("device-lost", "Fault response: Unsuccessful"),
    Sign("device-lost", "Timedout job: seqno"),
    Sign("device-lost", "Engine memory CAT error"),
    Sign("device-lost", "Xe has declared device", r".{0,20}? aswedged"),
    Sign("device-lost", "GPU HANG: ecode"),
    Sign("device-lost", "GPU has fallen off the bus"),
    Sign("ccl-ipc-exchange", "could not open device directory"),
    Sign("ccl-ipc-exchange", "ze_fd_manager.cpp:", r"\d{1,5} \w{1,40} : (?:exception|condition)"),
    Sign("ccl-ipc-exchange", "pidfd_", r"(?:getfd|open) .{0,160}? (?:operationnotpermitted|eperm)"),
    Sign("ccl-ipc-exchange", "pidfd is not supported", warning=True),
    Sign("shm-too-small", "Error while creating shared memory segment"),
    Sign("shm-too-small", "/dev/shm", r".{0,100}? nospaceleftondevice"),
    Sign("shm-too-small", "No space left on device", r"[:(\d)]{0,5} /(?:dev/shm|psm_|torch_)"),
    Sign("shm-too-small", "</torch_", r".{0,60}? nospaceleftondevice"),
    Sign("shm-too-small", "NCCL WARN Call to posix_fallocate failed"),
    Sign("shm-too-small", "Insufficient space in /dev/shm"),
    Sign("shm-too-small", "shared memory", r"\(shm\) (?<=insufficientsharedmemory\(shm\)) | \(shm\).{0,60}?nospace"),
    Sign("shm-too-small", "workers are out of shared memory"),
    Sign("mask-hides-peer", "comm_dev_uuids is not sub-vector of node_dev_uuids", warning=True),
    Sign("mask-hides-peer", "narrow device affinity mask", warning=True),
    Sign("sync-needs-cuda", "weight-transfer engine, which needs a CUDA device"),
    Sign("sync-same-device", "Duplicate GPU detected"),
    Sign("sync-same-device", "Attempting to use the same", r"(?:cuda|xpu)?device"),
    Sign("sync-stale-group", "Weight update group already initialized"),
    Sign("sync-stale-group", "called while a weight update is already active"),
    Sign("sync-name-mismatch", "no module or parameter named"),
    Sign("sync-name-mismatch", "params_dict[", r"\w{1,20}\] [~^]{0,80} keyerror:"),
    Sign(
        "sync-name-mismatch",
        "KeyError:",
        r"[\w.]{0,120}? (?:base_model\.|\.base_layer\.|\.lora_[ab]\.|_orig_mod\.|_wrapped_module\.)",
    ),
    Sign(Clue.XPU_OOM, "XPU out of memory", r"(?:(?!outofmemory|pleaseuse).){0,300}"),
    Sign(Clue.BARE_OOM, "_ERROR_OUT_OF_DEVICE_MEMORY"),
    Sign(Clue.BARE_OOM, "Allocation is out of device memory"),
    Sign(Clue.ONE_CARD, "ZE_AFFINITY_MASK=", r"\d(?![,\d])"),
    Sign(Clue.ONE_CARD, "device_count", r"(?:\(\))?[:=]{1,2}1(?!\d)"),
    Sign(Clue.HOST_OOM, "oom-kill"),
    Sign(Clue.HOST_OOM, "Out of memory: Kill"),
    Sign(Clue.HOST_OOM, "page allocation failure"),
    Sign(Clue.XE_HOST_PAGES, "xe_ttm_tt_populate"),
    Sign(Clue.XE_HOST_PAGES, "xe_gem_prime_export"),
    Sign(Clue.WORK, "Application startup complete"),
    Sign(Clue.WORK, "Available KV cache memory"),
    Sign(Clue.WORK, "Avg generation throughput:", r"[1-9]"),
    Sign(Clue.WORK, "HTTP/1.1 200", _after("completionshttp/1.1200", "generate/http/1.1200")),
    Sign(Clue.WORK, "it/s", r"(?<=\dit/s)"),  # A progress bar shows "?" for its rate until a step has ended.
    Sign(Clue.WORK, "s/it", r"(?<=\ds/it)"),
    Sign(Clue.WORK, "loss", r"[:=]?-?\d"),
    Sign(Clue.WORK, "reward", r"[:=]?-?\d"),
    Sign(Clue.WORK, "step", r"[:=]?(?:[2-9]|[1-9]\d) | \d{1,9}:?(?:done|ok|complete|finished)"),
    *(
        Sign(Clue.WORK, task, r"\d{0,9}:?(?:is|was)?(?:done|ok|complete|finished|succe|passed|took|verified)")
        for task in ("broadcast", "reduce", "gather", "sync", "training", "loading", "weights")
    ),
    Sign(Clue.STALL, "KeyboardInterrupt"),
    Sign(Clue.STALL, "timed out"),
    Sign(Clue.STALL, "timeout", r"error|expired|\(ms\)|after|waiting"),
    Sign(Clue.STALL, "No available shared memory broadcast block"),
    Sign(
        Clue.SCRIPT_ERROR,
        "Error:",
        _after(*(f"{kind}error:" for kind in _SCRIPT_ERRORS)),
    ),
)
