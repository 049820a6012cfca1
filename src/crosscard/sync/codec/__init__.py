"""Codecs turn tensors into frames and frames into weights: with Triton kernels on a card, and plain torch elsewhere."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

import torch

from crosscard.sync.codec.cpu.costs import DenseEncoder, HostEncoder
from crosscard.sync.codec.cpu.writer import TorchWriter
from crosscard.sync.codec.interface import Encoder, Writer
from crosscard.sync.codec.placed import Placed
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image

log = logging.getLogger("crosscard")


def _fault(trial_name: str, where: torch.device, *variant: object) -> str | None:
    """Compile some kernels and try them."""
    try:
        from crosscard.sync.codec.triton import trial

        return None if getattr(trial, trial_name)(Device(where), *variant) else "they disagree with the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton fails in many ways: not installed, no compiler, no headers
        return f"{type(error).__name__}: {str(error)[-300:]}"


@cache
def kernel_fault(where: torch.device, side: Literal["sender", "receiver"]) -> str | None:
    """Why this side cannot use the kernels on `where`. The first call compiles and tries them."""
    if (fault := _fault("encoder_agrees" if side == "sender" else "writer_agrees", where)) is None:
        return None
    reason = f"the {side}'s Triton kernels do not work on {where} ({fault})"
    log.warning("Every sync will be dense, as %s.", reason)
    return reason


@cache
def passes(
    trial_name: Literal["casts_agree", "look_up_agrees"], where: torch.device, to: torch.dtype, variant: object
) -> bool:
    """The same for a kernel that only saves time."""
    if fault := _fault(trial_name, where, to, variant):
        log.warning("Syncs will be slower, as the kernels that cast to %s do not work (%s).", to, fault)
    return fault is None


def make_encoder(image: Image, device: Device) -> Encoder:
    if not device.is_card:
        return HostEncoder(image, device)
    if fault := kernel_fault(device.where, "sender"):
        return DenseEncoder(image, device, fault)
    from crosscard.sync.codec.triton.encoder import FusedEncoder

    return FusedEncoder(image, device, partial(passes, "casts_agree", device.where))


def make_writer(image: Image, regions: Sequence[Placed], device: Device) -> Writer:
    if any(placed.memory.device != device.where for placed in regions):
        return TorchWriter(image, regions, device, "a receiver's weights are spread over several devices")
    if not device.is_card:
        return TorchWriter(image, regions, device, None)
    if fault := kernel_fault(device.where, "receiver"):
        return TorchWriter(image, regions, device, fault)
    from crosscard.sync.codec.triton.writer import FusedWriter

    return FusedWriter(regions, device)
