"""The choices that `crosscard run` offers. This module is light, as `--help` imports it."""

from enum import Enum


class _Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Device(_Name):
    """The values of `--device`."""

    AUTO = "auto"
    XPU = "xpu"
    CUDA = "cuda"
    CPU = "cpu"


class Layout(_Name):
    """The values of `--layout`: how each role is given its cards."""

    AUTO = "auto"
    MASK = "mask"
    INDEX = "index"
    WORKER_MASK = "worker-mask"


class Transport(_Name):
    """The values of `--transport`: what carries the weights."""

    AUTO = "auto"
    SHM = "shm"
    TLS = "tls"
    XCCL = "xccl"
    NCCL = "nccl"
    GLOO = "gloo"
