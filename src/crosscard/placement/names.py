"""The choices that `crosscard run` offers. This module is light, as `--help` imports it."""

from enum import Enum


class _Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Device(_Name):
    AUTO = "auto"
    XPU = "xpu"
    CUDA = "cuda"
    CPU = "cpu"


class Layout(_Name):
    AUTO = "auto"
    MASK = "mask"
    INDEX = "index"
    WORKER_MASK = "worker-mask"


class Transport(_Name):
    AUTO = "auto"
    SHM = "shm"
    XCCL = "xccl"
    NCCL = "nccl"
    GLOO = "gloo"
