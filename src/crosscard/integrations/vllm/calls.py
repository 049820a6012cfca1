"""Runs the trainer's half of a step beside the requests that make the workers run theirs."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import chain
from typing import TypeVar

import torch

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError
from crosscard.sync.sender import Sender

T = TypeVar("T")
R = TypeVar("R")

# A worker's own account, over the sync's socket, says more than its request's failure. Let it arrive first.
_GRACE_SECONDS = 0.5


def alongside(
    sender: Sender, local: Callable[[], T], remotes: Sequence[Callable[[], R]], timeout: float
) -> tuple[T, list[R]]:
    """Run `local` here and each of `remotes` in a thread. A remote's failure ends `local`'s wait for its workers."""
    done = threading.Event()
    guard = threading.Lock()

    def run(remote: Callable[[], R], future: "Future[R]") -> None:
        try:
            future.set_result(remote())
        except Exception as error:
            future.set_exception(error)
            cause = error if isinstance(error, CrosscardError) else PeerLostError(f"The server failed: {error}")
            while not done.wait(_GRACE_SECONDS):
                with guard:
                    if not done.is_set():
                        sender.interrupt(cause)

    futures: list[Future[R]] = [Future() for _ in remotes]
    for remote, future in zip(remotes, futures, strict=True):
        # Daemons, so that a frozen server cannot keep this process from exiting.
        threading.Thread(target=run, args=(remote, future), name="crosscard-control", daemon=True).start()
    try:
        result = local()
    finally:
        with guard:
            done.set()
    if wait(futures, timeout).not_done:
        raise DeadlineError(f"The server's workers finished, but it did not answer within {timeout:g} s. See its log.")
    return result, [future.result() for future in futures]


def first_device(
    weights: torch.nn.Module | Mapping[str, torch.Tensor] | Iterator[tuple[str, torch.Tensor]],
) -> tuple[torch.device, torch.nn.Module | Mapping[str, torch.Tensor] | Iterator[tuple[str, torch.Tensor]]]:
    """The device that `weights` start on, and `weights` with nothing taken from them."""
    tensors: Iterable[torch.Tensor]
    if isinstance(weights, torch.nn.Module):
        tensors = weights.parameters()
    elif isinstance(weights, Mapping):
        tensors = weights.values()
    else:
        head = [pair for _, pair in zip(range(1), weights, strict=False)]
        tensors, weights = [tensor for _, tensor in head], chain(head, weights)
    return next((tensor.device for tensor in tensors), torch.device("cpu")), weights
