"""Level Zero's structures and constants, under the names in its headers. A test compiles them against those."""

from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any, ClassVar

ZE_INIT_FLAG_GPU_ONLY = 1
ZE_DEVICE_TYPE_GPU = 1
ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1
ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS = 1
ZE_MAX_DEVICE_NAME = 256
ZE_MAX_DEVICE_UUID_SIZE = 16
ZE_MAX_DRIVER_UUID_SIZE = 16


class Result(IntEnum):
    """The failure codes of `ze_result_t` that messages give by name."""

    ZE_RESULT_ERROR_DEVICE_LOST = 0x70000001
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY = 0x70000002
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET = 0x70000006
    ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000
    ZE_RESULT_ERROR_NOT_AVAILABLE = 0x70010001
    ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000
    ZE_RESULT_ERROR_UNINITIALIZED = 0x78000001
    ZE_RESULT_ERROR_UNSUPPORTED_VERSION = 0x78000002
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE = 0x78000003
    ZE_RESULT_ERROR_INVALID_ARGUMENT = 0x78000004
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE = 0x78000009
    ZE_RESULT_ERROR_UNKNOWN = 0x7FFFFFFE


class Tagged(Structure):
    """A structure that starts with its own type and a chain of extensions."""

    _fields_: ClassVar[Any] = (("stype", c_uint32), ("pNext", c_void_p))
    STYPE: int

    def __init__(self, **fields: int) -> None:
        super().__init__(stype=self.STYPE, **fields)


class ze_driver_properties_t(Tagged):
    """A driver's identity and version."""

    STYPE = 0x1
    _fields_ = (("uuid", c_uint8 * ZE_MAX_DRIVER_UUID_SIZE), ("driverVersion", c_uint32))


class ze_device_properties_t(Tagged):
    """A device's identity, flags and limits."""

    STYPE = 0x3
    _fields_ = (
        ("type", c_uint32),
        ("vendorId", c_uint32),
        ("deviceId", c_uint32),
        ("flags", c_uint32),
        ("subdeviceId", c_uint32),
        ("coreClockRate", c_uint32),
        ("maxMemAllocSize", c_uint64),
        ("maxHardwareContexts", c_uint32),
        ("maxCommandQueuePriority", c_uint32),
        ("numThreadsPerEU", c_uint32),
        ("physicalEUSimdWidth", c_uint32),
        ("numEUsPerSubslice", c_uint32),
        ("numSubslicesPerSlice", c_uint32),
        ("numSlices", c_uint32),
        ("timerResolution", c_uint64),
        ("timestampValidBits", c_uint32),
        ("kernelTimestampValidBits", c_uint32),
        ("uuid", c_uint8 * ZE_MAX_DEVICE_UUID_SIZE),
        ("name", c_char * ZE_MAX_DEVICE_NAME),
    )


class ze_device_usablemem_size_ext_properties_t(Tagged):
    """The memory that can still be allocated. A driver without this extension leaves it at 0."""

    STYPE = 0x20041
    _fields_ = (("currUsableMemSize", c_uint64),)


class ze_device_memory_properties_t(Tagged):
    """One of a device's memories."""

    STYPE = 0x7
    _fields_ = (
        ("flags", c_uint32),
        ("maxClockRate", c_uint32),
        ("maxBusWidth", c_uint32),
        ("totalSize", c_uint64),
        ("name", c_char * ZE_MAX_DEVICE_NAME),
    )


class ze_pci_address_ext_t(Structure):
    """A PCI address."""

    _fields_ = (("domain", c_uint32), ("bus", c_uint32), ("device", c_uint32), ("function", c_uint32))

    def __str__(self) -> str:
        return f"{self.domain:04x}:{self.bus:02x}:{self.device:02x}.{self.function:x}"


class ze_pci_speed_ext_t(Structure):
    """A PCIe link's generation, lanes and bandwidth."""

    _fields_ = (("genVersion", c_int32), ("width", c_int32), ("maxBandwidth", c_int64))


class ze_pci_ext_properties_t(Tagged):
    """A device's PCI address and top speed."""

    STYPE = 0x10008
    _fields_ = (("address", ze_pci_address_ext_t), ("maxSpeed", ze_pci_speed_ext_t))


class ze_context_desc_t(Tagged):
    """The options of a new context."""

    STYPE = 0xD
    _fields_ = (("flags", c_uint32),)


class ze_command_queue_desc_t(Tagged):
    """The options of a new command queue."""

    STYPE = 0xE
    _fields_ = (
        ("ordinal", c_uint32),
        ("index", c_uint32),
        ("flags", c_uint32),
        ("mode", c_uint32),
        ("priority", c_uint32),
    )


class ze_device_mem_alloc_desc_t(Tagged):
    """The options of an allocation on a device."""

    STYPE = 0x15
    _fields_ = (("flags", c_uint32), ("ordinal", c_uint32))


class zes_pci_properties_t(Tagged):
    """A device's PCI address and top speed, as Sysman reports them."""

    STYPE = 0x2
    _fields_ = (
        ("address", ze_pci_address_ext_t),
        ("maxSpeed", ze_pci_speed_ext_t),
        ("haveBandwidthCounters", c_uint8),
        ("havePacketCounters", c_uint8),
        ("haveReplayCounters", c_uint8),
    )


class zes_mem_state_t(Tagged):
    """A memory's size and free bytes, as Sysman reports them."""

    STYPE = 0x1E
    _fields_ = (("health", c_uint32), ("free", c_uint64), ("size", c_uint64))
