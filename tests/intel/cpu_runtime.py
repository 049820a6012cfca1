"""Has Intel's Triton compile for an Intel GPU, and runs the SPIR-V on Intel's OpenCL CPU runtime.

This stands in for the card: CPU tensors are its memory, and a launcher here takes the place of Triton's, which needs
SYCL. It works with triton-xpu 3.3.0b1, under `stack.triton_env`.
"""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from crosscard.sync.codec.triton import launch, look_up, recomputer, tables, writer
from tests.intel.stack import SUB_GROUP_SIZES

_SCALARS = {"fp32": ctypes.c_float, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "u64": ctypes.c_uint64}
_CL_DEVICE_TYPE_CPU, _CL_PROGRAM_BUILD_LOG = 2, 0x1183
_OP_EXTENSION, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 16, 17
_KERNEL_ATTRIBUTES_INTEL, _MAX_WORKGROUP_SIZE_INTEL = 5892, 5893


class Runtime:
    def __init__(self):
        self._library = ctypes.CDLL("libOpenCL.so.1")
        platform, self._device = c_void_p(), c_void_p()
        self._call("clGetPlatformIDs", 1, byref(platform), None)
        self._call("clGetDeviceIDs", platform, ctypes.c_uint64(_CL_DEVICE_TYPE_CPU), 1, byref(self._device), None)
        self._context = self._make("clCreateContext", None, 1, byref(self._device), None, None)
        self._queue = self._make("clCreateCommandQueueWithProperties", self._context, self._device, None)

    def load(self, name, spirv, *_):
        spirv = _without_size_hint(spirv)
        program = self._make("clCreateProgramWithIL", self._context, spirv, c_size_t(len(spirv)))
        if self._library.clBuildProgram(program, 1, byref(self._device), b"", None, None):
            log = ctypes.create_string_buffer(1 << 16)
            self._call(
                "clGetProgramBuildInfo", program, self._device, _CL_PROGRAM_BUILD_LOG, c_size_t(1 << 16), log, None
            )
            raise RuntimeError(log.value.decode())
        return program, self._make("clCreateKernel", program, name.encode()), 0, 0

    def launcher(self, source, _metadata):
        def run(x, y, z, _stream, kernel, metadata, _launch, _enter, _exit, *arguments):
            typed = zip(source.signature.values(), arguments, strict=True)
            passed = [(kind, value) for kind, value in typed if kind != "constexpr"]
            for at, (kind, value) in enumerate(passed):
                if kind.startswith("*"):
                    address = value if isinstance(value, int) else value.data_ptr()  # as Intel's launcher takes them
                    self._call("clSetKernelArgSVMPointer", kernel, at, c_void_p(address))
                else:
                    scalar = _SCALARS[kind](value)
                    self._call("clSetKernelArg", kernel, at, c_size_t(ctypes.sizeof(scalar)), byref(scalar))
            if metadata.shared:
                self._call("clSetKernelArg", kernel, len(passed), c_size_t(metadata.shared), None)
            width = metadata.num_warps * metadata.threads_per_warp
            sizes = (c_size_t * 3)(x * width, y, z), (c_size_t * 3)(width, 1, 1)
            self._call("clEnqueueNDRangeKernel", self._queue, kernel, 3, None, *sizes, 0, None, None)
            self._call("clFinish", self._queue)

        return run

    def _call(self, name, *arguments):
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} returned {code}")

    def _make(self, name, *arguments):
        function, code = getattr(self._library, name), ctypes.c_int()
        function.restype = c_void_p
        handle = c_void_p(function(*arguments, byref(code)))
        if code.value:
            raise RuntimeError(f"{name} returned {code.value}")
        return handle


def _without_size_hint(spirv):
    """The CPU runtime refuses SPV_INTEL_kernel_attributes, which only carries the largest work-group size."""
    words, at, kept = memoryview(spirv).cast("I"), 5, [spirv[:20]]
    while at < len(words):
        instruction = words[at : at + (words[at] >> 16)]
        code = instruction[0] & 0xFFFF
        if not (
            (code == _OP_CAPABILITY and instruction[1] == _KERNEL_ATTRIBUTES_INTEL)
            or (code == _OP_EXECUTION_MODE and instruction[2] == _MAX_WORKGROUP_SIZE_INTEL)
            or (code == _OP_EXTENSION and b"kernel_attributes" in bytes(instruction))
        ):
            kept.append(bytes(instruction))
        at += len(instruction)
    return b"".join(kept)


def install(target):
    """From now on, kernels launched on CPU tensors get the settings and the compiler of `target`, such as "bmg"."""
    properties = {
        "sub_group_sizes": SUB_GROUP_SIZES[target],
        "max_work_group_size": 1024,
        "has_fp64": target != "dg2",
        "has_subgroup_matrix_multiply_accumulate": True,
        "has_subgroup_2d_block_io": target != "dg2",
    }
    # The back end builds a module against SYCL, only to turn a number into this name.
    backend = triton.backends.backends["intel"].compiler.__init__.__globals__
    backend["compile_module_from_src"] = lambda *_: SimpleNamespace(parse_device_arch=lambda _: target)
    runtime = Runtime()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("xpu", properties, 32),
            launcher_cls=runtime.launcher,
            utils=SimpleNamespace(load_binary=runtime.load, get_device_properties=lambda _: {"max_shared_mem": 65536}),
        )
    )
    with mock.patch("torch.xpu.get_device_properties", lambda _: SimpleNamespace(**properties)):
        settings = launch.settings_for(torch.device("xpu", 0))
    look_up.settings_for = recomputer.settings_for = tables.settings_for = writer.settings_for = lambda _: settings
