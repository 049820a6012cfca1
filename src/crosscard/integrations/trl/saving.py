"""Works out, in a run without overlap, what overlap would have saved."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SAVING = "_crosscard_saving"
"""The attribute of TRL's `VLLMGeneration` that holds one, while it trains."""


class Saving:
    """Each batch but the first could have been generated while the trainer worked on the one before."""

    def __init__(self) -> None:
        self._started, self._seconds = time.monotonic(), 0.0
        self._last_ended: float | None = None

    @contextmanager
    def generating(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        ended = time.monotonic()
        if self._last_ended is not None:
            self._seconds += min(ended - began, began - self._last_ended)
        self._last_ended = ended

    def __str__(self) -> str:
        whole = time.monotonic() - self._started
        return (
            f"With a card for each role, crosscard.enable_trl(overlap=True) would have saved about "
            f"{self._seconds:,.1f} s of these {whole:,.1f} s ({self._seconds / whole:.0%})."
        )
