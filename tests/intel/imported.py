"""Pins a shared mapping as the bridge does, and prints what Intel's driver then says of it."""

import json
import mmap
import sys
from ctypes import CFUNCTYPE, addressof, byref, c_char, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

from crosscard.cards import level_zero
from crosscard.cards import ze_types as ze
from crosscard.doctor.probes.level_zero import _Context
from crosscard.sync.transport.pinning import pin

_MEMORY_TYPE_UNKNOWN = 0


class ze_memory_allocation_properties_t(ze.Tagged):
    STYPE = 0x17
    _fields_ = (("type", c_uint32), ("id", c_uint64), ("pageSize", c_uint64))


level_zero.step = lambda *_: None  # There is no parent to tell.
context = _Context([level_zero.list_devices()[0]["uuid"]])
api, ring = context.api, mmap.mmap(-1, 32 << 20)
address = addressof(c_char.from_buffer(ring))


def imported():
    answers = []
    for driver in api.handles("zeDriverGet"):
        function = api.create("zeDriverGetExtensionFunctionAddress", driver, b"zexDriverGetHostPointerBaseAddress")
        own, base = api.create("zelLoaderTranslateHandle", 0, driver), c_void_p()
        code = CFUNCTYPE(c_uint32, c_void_p, c_void_p, c_void_p)(function.value)(own, address + 5000, byref(base))
        answers.append((code, base.value) == (0, address))
    return answers


before = imported()
unpin = pin(SimpleNamespace(data_ptr=lambda: address, nbytes=len(ring)), SimpleNamespace(type="xpu"))
during = imported()
# This is what torch's `is_pinned` comes down to.
properties = ze_memory_allocation_properties_t()
api.call("zeMemGetAllocProperties", context.handle, c_void_p(address), byref(properties), None)
unpin()
facts = {
    "imported": [before, during, imported()],
    "counts as pinned": properties.type != _MEMORY_TYPE_UNKNOWN,
    "card addresses above 2^63": context.allocate(0, 1 << 20).value >= 1 << 63,
}
json.dump(facts, sys.stdout)
