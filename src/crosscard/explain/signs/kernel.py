"""The messages of the xe and i915 kernel drivers, and of the kernel around them."""

from crosscard.explain.signs.sign import Clue, Sign, both, near, preceded_by, unless

BAR = "Turn on Resizable BAR and Above 4G Decoding in the firmware set-up, then check with `crosscard devices`."
_FIRMWARE = (
    "The kernel driver could not start the card. Update the kernel and `linux-firmware`, rebuild the initramfs, power "
    "the host off and on, then check with `crosscard devices`."
)
_KERNEL = "This kernel is too old for the card. Upgrade it, then check with `crosscard devices`."

_ADDRESS = r"[\da-f]{4,5}:[\da-f]{2}:[\da-f]{2}\.\d"
_INTEL = near(rf"(?:xe|i915){_ADDRESS} | gt\d:", 200)
# A reset loads the firmware again, and prints the same when that fails.
_AT_BOOT = unless(near("tryingreset | resetstarted | resetting | gpuhang | enginereset"))
_NEVER_STARTED = both(_AT_BOOT, near("loadfailed:status | gucinit(?:ialization)?failed", 800, 800))

SIGNS = (
    Sign("no-device", "Small BAR device", warning=True, remedy=BAR),
    Sign("no-device", "GuC init", r"(?:ialization)?failed", where=_AT_BOOT, remedy=_FIRMWARE),
    Sign("no-device", "load failed: status", r"=0x", where=_AT_BOOT, remedy=_FIRMWARE),
    Sign("no-device", "GuC firmware", r"[\w./]{1,40}:fetchfailed", remedy=_FIRMWARE),
    Sign("no-device", "Failed to initialize GPU, declaring it wedged", remedy=_FIRMWARE),
    Sign("no-device", "probe with driver", r"(?:xe|i915)failed", remedy=_FIRMWARE),
    Sign("no-device", "i915: probe of", rf"{_ADDRESS}failed", remedy=_FIRMWARE),
    Sign("no-device", "xe: probe of", rf"{_ADDRESS}failed", remedy=_FIRMWARE),
    Sign(
        "no-device",
        "Your graphics device",
        r"[\da-f]{4}isnot(?:properly|officially)supported",
        # Each of the two drivers says this of cards that it leaves to the other.
        where=unless(near("initialized(?:xe|i915)", 16000, 4000)),
        warning=True,
        remedy=_KERNEL,
    ),
    Sign("device-lost", "Engine reset", r":engine_class | :guc_id | failed"),
    Sign("device-lost", "Fault response: Unsuccessful"),
    Sign("device-lost", "Timedout job: seqno"),
    Sign("device-lost", "Engine memory CAT error"),
    Sign("device-lost", "Xe has declared device", r".{0,20}? aswedged", where=unless(_NEVER_STARTED)),
    Sign("device-lost", "able failed to respond", where=preceded_by("schedule(?:en|dis) | pendingenable/dis", 20)),
    Sign("device-lost", "Check job timeout:", r"[\w=,]{1,80}? notstarted"),
    Sign("device-lost", "VM job timed out on non-killed execqueue"),
    Sign("device-lost", "TLB invalidation", r"(?:response)?timedout | fencetimeout", where=_INTEL),
    Sign("device-lost", "reset", r"started | failed\(- | requesttimedout | ting(?:chip|[rbcv]cs\d)", where=_INTEL),
    Sign("device-lost", "-submitted job timed out", where=_INTEL),
    Sign("device-lost", "device coredump has been created", where=_INTEL),
    Sign("device-lost", "GPU HANG", ":ecode | detected!"),
    Sign("device-lost", "context reset due to GPU hang"),
    Sign("device-lost", "Fence expiration time out i915"),
    Sign("device-lost", "Unable to change power state from D3", r".{0,30}? deviceinaccessible", where=_INTEL),
    Sign("device-lost", "GPU has fallen off the bus"),
    Sign("out-of-resources", "VM worker error: -12", aftermath=True),
    Sign("p2p-unavailable", "cannot be used for peer-to-peer DMA", warning=True),
    Sign("driver-crash", "in libze_intel_gpu.so", where=near("segfault|generalprotection|trap", 160), aftermath=True),
    Sign(Clue.HOST_OOM, "oom-kill"),
    Sign(Clue.HOST_OOM, "Out of memory: Kill"),
    Sign(Clue.HOST_OOM, "page allocation failure"),
    Sign(Clue.XE_HOST_PAGES, "xe_ttm_tt_populate"),
    Sign(Clue.XE_HOST_PAGES, "xe_gem_prime_", "export|import"),
    Sign(Clue.XE_HOST_PAGES, "xe_dma_buf_", "map|pin"),
)
