"""How many blocks to compare at a time, so that their changes fill most of a frame."""

from crosscard.sync.codec.interface import Job
from crosscard.sync.format.frames import MAX_DELTA_BLOCKS, SLOT_BLOCKS
from crosscard.sync.format.image import WORDS

_CHANGES_A_FRAME = 3_200_000
_CHANGES_A_PACKED_FRAME = 150_000


class Pace:
    """The share of words that is expected to change: as in the last version, or in the last blocks if that is more."""

    def __init__(self) -> None:
        self._usual = 0.1
        self.begin(Job())

    @property
    def dense(self) -> bool:
        """Whether the next blocks will probably be cheaper dense."""
        return self._share > self._limit

    @property
    def blocks(self) -> int:
        return max(SLOT_BLOCKS, min(int(self._changes / (self._share * WORDS + 1e-9)), MAX_DELTA_BLOCKS))

    def begin(self, job: Job) -> None:
        """The job itself is not kept: its baseline may be dropped to give training the memory."""
        self._share, self._limit = self._usual, job.limit
        self._changes = _CHANGES_A_PACKED_FRAME if job.packed else _CHANGES_A_FRAME

    def note(self, changes: int, blocks: int) -> bool:
        """Take in a count. Returns whether those blocks are cheaper dense."""
        share = changes / (max(blocks, 1) * WORDS)
        self._share = max(share, min(self._usual, self._limit))
        return share > self._limit

    def end(self, changes: int, blocks: int) -> None:
        self._usual = changes / (blocks * WORDS)
