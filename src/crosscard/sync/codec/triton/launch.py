"""How each kind of card launches the kernels.

A program always covers one block, so more warps leave each thread less of it to hold. Intel's settings have enough
warps that its compiler spills no register: tests/intel checks that; see docs/internals/data-path.md.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Options = dict[str, int | str]

_WARP = 32


class Settings(NamedTuple):
    """Warps, for each kernel."""

    gather: int
    encode: int
    casting: int
    """The same two, where they cast, and `look_up`."""
    coding: int
    """The same two, where they also look up codes."""
    linear: int
    """`write_dense` and `measure`, over one aligned run."""
    strided: int
    """The same two, over any other region."""
    wide: int
    """The same two, where the region's offsets need 64 bits."""
    changes: int
    """`write_delta`."""
    wide_changes: int
    wide_registers: bool = False
    """Even the most warps spill on a wide region, or with codes, unless each thread has twice the usual registers."""
    write_and_measure: int | None = None
    """None where its barrier may not order a card's own memory: Intel's compiler has not always had it do so."""

    def for_blocks(self, linear: bool, wide: bool) -> Options:
        if linear or not wide:
            return {"num_warps": self.linear if linear else self.strided}
        return self._with_registers(self.wide)

    def for_codes(self) -> Options:
        return self._with_registers(self.coding)

    def for_products(self) -> Options:
        """`add_products` needs about as many registers as a wide region does."""
        return self.for_blocks(linear=False, wide=True)

    def for_changes(self, divides_wide: bool) -> Options:
        return {"num_warps": self.wide_changes if divides_wide else self.changes}

    def _with_registers(self, warps: int) -> Options:
        return {"num_warps": warps} | ({"grf_mode": _double_registers()} if self.wide_registers else {})


CUDA = Settings(
    gather=4, encode=4, casting=2, coding=4, linear=4, strided=8, wide=8, changes=1, wide_changes=1, write_and_measure=4
)
XE2 = Settings(gather=4, encode=8, casting=8, coding=16, linear=4, strided=16, wide=32, changes=1, wide_changes=1)
"""Battlemage and Ponte Vecchio, whose registers hold 64 bytes."""
ALCHEMIST = Settings(
    gather=8,
    encode=16,
    casting=32,
    coding=32,
    linear=8,
    strided=32,
    wide=32,
    changes=2,
    wide_changes=4,
    wide_registers=True,
)
"""The Arc A series and the integrated GPUs of its time, whose registers hold 32."""


def settings_for(where: torch.device) -> Settings:
    if where.type != "xpu":
        return CUDA
    card = torch.xpu.get_device_properties(where)
    # The narrowest sub-group is one register of 32-bit values. Unlike a name or an id, that holds for later cards too.
    settings = ALCHEMIST if min(card.sub_group_sizes) == 8 else XE2
    most = card.max_work_group_size // _WARP  # 16 on some integrated GPUs
    fewer: dict[str, Any] = {name: most for name, warps in settings._asdict().items() if (warps or 0) > most}
    return settings._replace(**fewer)


class Launcher:
    """Launches one variant of a kernel. Triton's search for the variant takes longer than the launch, so it runs once.

    It keeps to one card. Each call must give every argument, and all must be as the first call's in what Triton
    specialises on: dtypes, alignment, constants, and whether a number that is not exempt is 1 or a multiple of 16.
    """

    def __init__(self, kernel: Any, options: Options) -> None:
        self._kernel, self._options = kernel, options
        self._found: tuple[Any, ...] = ()

    def __call__(self, programs: int, *arguments: object) -> None:
        if self._found:  # as torch.compile launches its kernels; the Nones are for profilers' hooks
            run, stream_of, card, function, metadata = self._found
            run(programs, 1, 1, stream_of(card), function, metadata, None, None, None, *arguments)
        elif kernel := self._kernel[(programs,)](*arguments, **self._options):  # Triton's interpreter gives None
            from triton.runtime import driver

            stream = driver.active.get_current_stream, driver.active.get_current_device()
            self._found = kernel.run, *stream, kernel.function, kernel.packed_metadata

    @property
    def pointer(self) -> Callable[[torch.Tensor], object]:
        """Gives a tensor's argument. After the first call that is its address.

        CUDA's launcher then does not ask the driver about it. Intel's still does, which costs only time.
        """
        return torch.Tensor.data_ptr if self._found else lambda tensor: tensor


def in_triton(dtype: torch.dtype) -> object:
    import triton.language as tl

    return getattr(tl, str(dtype).removeprefix("torch."))


def _double_registers() -> str:
    import triton

    release = tuple(map(int, triton.__version__.split(".")[:2]))
    return "256" if release >= (3, 6) else "large"
