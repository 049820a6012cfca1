"""The settings that are tried against a fault, as `NAME=VALUE` words."""

RESIDENCY = (
    "SYCL_UR_L0_RESTRICT_USM_RESIDENCY_TO_P2P=1",
    "UR_L0_USM_RESIDENT=0x1",
    # Only the first Level Zero adapter reads the variable above, and Battlemage uses the second by default.
    "SYCL_UR_USE_LEVEL_ZERO_V2=0 UR_L0_USM_RESIDENT=0x1",
)
NO_PEER_ACCESS = "NEOReadDebugKeys=1 ForceZeDeviceCanAccessPerReturnValue=0"
NO_DEFERRED_BACKING = "NEOReadDebugKeys=1 EnableDeferBacking=0"

PROMISING = {"allocate": (*RESIDENCY, NO_PEER_ACCESS), "host-ram": (NO_DEFERRED_BACKING,)}
"""By the probe that failed, in the order in which `run` prefers them."""

OFTEN_SUGGESTED = (
    "SYCL_UR_USE_LEVEL_ZERO_V2=0",
    "SYCL_UR_USE_LEVEL_ZERO_V2=1",
    "SYCL_ENABLE_DEFAULT_CONTEXTS=0",
    "ZE_FLAT_DEVICE_HIERARCHY=FLAT",
    "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE",
    "PYTORCH_XPU_ALLOC_CONF=backend:native",
    "UMF_PROXY=0",
    "ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
)
"""Reported useless against the false OOM on two B580s. `doctor` tries them so that nobody has to again."""


def variables(setting: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in setting.split())}


def is_debug_key(setting: str) -> bool:
    return "NEOReadDebugKeys" in variables(setting)


def reaches_driver(setting: str) -> bool:
    """Whether Level Zero reads it, as opposed to the layers above."""
    return setting.startswith(("ZE_", "NEO"))
