"""Prints, by device id, the driver's values behind two of torch's device properties."""

import json
from ctypes import byref, c_uint32

from crosscard.cards import level_zero
from crosscard.cards import ze_types as ze


class ze_device_compute_properties_t(ze.Tagged):
    STYPE = 0x4
    _fields_ = (
        ("maxTotalGroupSize", c_uint32),
        ("otherLimits", c_uint32 * 7),
        ("numSubGroupSizes", c_uint32),
        ("subGroupSizes", c_uint32 * 8),
    )


level_zero.step = lambda *_: None  # There is no parent to tell.
api, limits = level_zero.LevelZero(), {}
for device in (device for _, devices in api.gpus() for device in devices):
    compute = ze_device_compute_properties_t()
    api.call("zeDeviceGetComputeProperties", device, byref(compute))
    limits[hex(api.properties(device).deviceId)] = {
        "sub_group_sizes": sorted(compute.subGroupSizes[: compute.numSubGroupSizes]),
        "max_work_group_size": compute.maxTotalGroupSize,
    }
print(json.dumps(limits))
