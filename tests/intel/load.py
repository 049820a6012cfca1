"""Has Intel's driver load the machine code that variants.py left in a folder, and prints what it says of each."""

import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path

from crosscard.cards import level_zero
from crosscard.cards import ze_types as ze
from crosscard.doctor.probes.level_zero import _Context

_NATIVE = 1
_TOO_MANY = 4096  # A driver that takes this group checks none.


class ze_module_desc_t(ze.Tagged):
    STYPE = 0x1B
    _fields_ = (("format", c_int), ("inputSize", c_size_t), ("pInputModule", c_char_p), ("options", c_void_p * 2))


class ze_kernel_desc_t(ze.Tagged):
    STYPE = 0x1D
    _fields_ = (("flags", c_uint32), ("pKernelName", c_char_p))


class ze_kernel_properties_t(ze.Tagged):
    STYPE = 0x1E
    _fields_ = (("otherSizes", c_uint32 * 10), ("spillMemSize", c_uint32), ("uuid", c_uint8 * 32))


def takes(kernel, threads):
    try:
        api.call("zeKernelSetGroupSize", kernel, threads, 1, 1)
    except level_zero.LevelZeroError:
        return False
    return True


level_zero.step = lambda *_: None  # There is no parent to tell.
context = _Context([level_zero.list_devices()[0]["uuid"]])
api, loaded = context.api, {}
for path in Path(sys.argv[1]).glob("*.bin"):
    name, threads, _ = path.stem.split("-")
    code, module, properties = path.read_bytes(), c_void_p(), ze_kernel_properties_t()
    description = ze_module_desc_t(format=_NATIVE, inputSize=len(code), pInputModule=code)
    api.call("zeModuleCreate", context.handle, context.devices[0], byref(description), byref(module), None)
    kernel = api.create("zeKernelCreate", module, byref(ze_kernel_desc_t(pKernelName=name.encode())))
    api.call("zeKernelGetProperties", kernel, byref(properties))
    sizes = [size for size in (int(threads), _TOO_MANY) if takes(kernel, size)]
    loaded[path.stem] = {"group_sizes": sizes, "spill": properties.spillMemSize}
print(json.dumps(loaded))
