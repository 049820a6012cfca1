"""Gets a coder its tables from the receivers, in the middle of a version."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from crosscard.errors import ProtocolError
from crosscard.sync.codec.coder import Coder, Named, Tables
from crosscard.sync.codec.with_codes import WithCodes
from crosscard.sync.format.coding import TABLE, Coding
from crosscard.sync.messages import MAX_PEAKS, Tabulate
from crosscard.sync.sender.outlet import Outlet


class Codes:
    """The coded entries of one image."""

    def __init__(self, codings: Sequence[Coding], outlet: Outlet) -> None:
        self._outlet, self.coder = outlet, Coder(codings, outlet.device)
        self.unknown: set[Coding] = set()
        """Those whose receivers had all left when a table was needed. The last version has zeros for them."""

    def added_to(self, tensors: Named) -> Iterator[tuple[str, torch.Tensor]]:
        self._forget_unknown()
        return self.coder.code(tensors, self._ask)

    def added_to_held(self, tensors: Mapping[str, torch.Tensor], places: object) -> tuple[WithCodes, object]:
        self._forget_unknown()
        return self.coder.code_held(tensors, places, self._ask)

    def _forget_unknown(self) -> None:
        while self.unknown:
            self.coder.forget(self.unknown.pop())

    def _ask(self, coding: Coding, peaks: list[int]) -> Tables:
        parts = [self._ask_once(coding, peaks[at : at + MAX_PEAKS]) for at in range(0, len(peaks), MAX_PEAKS)]
        return np.concatenate([codes for codes, _ in parts]), np.concatenate([scales for _, scales in parts])

    def _ask_once(self, coding: Coding, peaks: list[int]) -> Tables:
        for peer in [peer for peer in self._outlet.peers if peer.coding == coding]:
            if answer := self._outlet.ask(peer, Tabulate(peaks)):
                if (len(answer.codes), len(answer.scales)) != (len(peaks) * TABLE, len(peaks) * 4):
                    raise ProtocolError(f"{len(answer.codes):,} codes came for {len(peaks)} tables.")
                return np.frombuffer(answer.codes, np.uint8).reshape(-1, TABLE), np.frombuffer(answer.scales, "f4")
        self.unknown.add(coding)
        return np.zeros((len(peaks), TABLE), np.uint8), np.zeros(len(peaks), np.float32)
