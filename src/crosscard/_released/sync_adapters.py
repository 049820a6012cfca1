"""Released calls of `crosscard.sync` whose arguments have changed in kind."""

from typing import Any

import torch

from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.interface import Job


def job(snapshot: torch.Tensor | None = None, *rest: Any, **options: Any) -> Job:
    return Job(None if snapshot is None else Snapshot(snapshot), *rest, **options)
