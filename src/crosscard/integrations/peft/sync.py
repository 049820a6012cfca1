"""A server's client that takes PEFT models, and sends the adapter alone or merged into the base."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

import torch

from crosscard.errors import DeadlineError, MismatchError, PeerLostError, UsageError
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter, has_adapters
from crosscard.integrations.peft.base import Base
from crosscard.policy.adapter import AdapterRoom, AdapterTensors
from crosscard.policy.base import BaseAnswer
from crosscard.protocol import AdapterControl
from crosscard.sync.format.manifest import parse_dtype, some
from crosscard.sync.sender.source import Weights
from crosscard.text import printable
from crosscard.trainer import effect, scoring
from crosscard.trainer.client import ServerSync
from crosscard.trainer.names import unwrapped
from crosscard.trainer.replicas import Control

T = TypeVar("T")

logger = logging.getLogger("crosscard")


class LoraSync(ServerSync[Control]):
    """A `ServerSync` that follows `lora`. Unless a subclass gives `_room`, it merges.

    A server is sent an adapter alone only once it has shown that it computes with one, over the trainer's base.
    """

    _adapter: Adapter | None = None
    _merged: tuple[torch.nn.Module, Weights] | None = None
    _dtype = torch.float32
    _inert: str | None = None
    """How a server failed a proof that had to wait until after a sync."""

    def close(self) -> None:
        self._adapter = self._merged = self._inert = None
        super().close()

    def _room(self, server: Control) -> AdapterRoom | None:
        """What an inspected server says of its room for an adapter. With one, it is an `AdapterControl`."""
        return None

    def _sends_adapter_of(self, model: torch.nn.Module) -> bool:
        """Whether that is so. If not, the caller merges."""
        model = unwrapped(model)
        with self._giving_up():
            return self._takes(model, merges=False) and self._newcomers(model, merges=False) is not None

    def _as_sent(self, weights: Weights) -> Weights:
        if isinstance(weights, torch.nn.Module) and self._takes(model := unwrapped(weights)):
            with self._giving_up():
                if self._adapter is not None and (tensors := self._alone(model, self._adapter)) is not None:
                    return tensors
            self._merged = self._merged or (model, _merge(model))
            return super()._as_sent(self._merged[1])
        self._adapter = self._merged = None
        return super()._as_sent(weights)

    def _takes(self, model: torch.nn.Module, merges: bool = True) -> bool:
        """Whether `model` is PEFT's. If so, `_adapter` is its adapter, or None where that is to be merged."""
        last = self._adapter
        if (last and last.model is model and last.is_current()) or (self._merged and self._merged[0] is model):
            return True
        if not has_adapters(model):
            return False
        self._adapter = self._merged = None
        self._policy.check_next()
        if self._lora != "merge" and self._policy.ranks_of(model).first(self._have_room, bool):
            try:
                self._adapter = Adapter(model, self._policy.names.name_of, self._timeout)
                self._policy.base_noise = self._adapter.base.noise
            except NotAnAdapter as obstacle:
                self._merge_instead(model, UsageError(f"The adapter cannot be sent alone: {obstacle}."), merges)
        return True

    def _have_room(self) -> bool:
        self.wait_for_servers()
        rooms = {server.url: self._room(server) for server in self._replicas.present.values()}
        lacking = [url for url, room in rooms.items() if room is None]
        if lacking and self._lora == "adapter":
            raise UsageError(
                f"lora is 'adapter', and the server at {lacking[0]} takes none. Start vLLM with --enable-lora, as "
                "`crosscard run --lora` does, or pass lora='merge'."
            )
        dtypes = {room.dtype for room in rooms.values() if room}
        self._dtype = parse_dtype(dtypes.pop()) if len(dtypes) == 1 else torch.float32
        return not lacking

    def _merge_instead(self, model: torch.nn.Module, why: UsageError | MismatchError, merges: bool) -> None:
        self._adapter, told = None, printable(str(why))
        self._policy.owed_proofs.clear()
        if self._lora == "adapter":
            raise type(why)(f"{told} With lora='auto' or 'merge', it is merged into the weights.")
        try:
            self._merged = (model, _merge(model)) if merges else None
        except UsageError:
            raise type(why)(f"{told} Nor can it be merged, as the base is quantised or PEFT has no way to.") from None
        logger.warning("%s So it is merged into the weights.", told)

    def _alone(self, model: torch.nn.Module, adapter: Adapter) -> AdapterTensors | None:
        """The adapter, with whatever the servers lack of its base. None where it must be merged after all."""
        base, ranks = adapter.base, self._policy.ranks_of(model)
        look = base.look()  # a card reads the base while Python copies the adapter
        tensors = adapter.tensors(self._dtype)
        if (newcomers := self._newcomers(model, merges=True)) is None:
            return None
        flags = look()
        changed = base.names(ranks.any(flags)) if flags is not None else set()
        if newcomers or flags is None or (changed and adapter.inexact):
            lacking = self._compare(model, adapter, changed)
        else:
            lacking = changed
        base.accept()
        if not lacking or not (names := _with_partners(lacking, adapter.together, base)):
            return tensors
        logger.warning("The server's base is not the trainer's, so it is sent %s.", printable(some(names)))
        both = AdapterTensors(tensors | {name: base.tensors[name] for name in names})
        both.of_base = names
        return both

    def _newcomers(self, model: torch.nn.Module, merges: bool) -> list[str] | None:
        """The replicas that have yet to be sent this adapter, each proved to compute with it. None if one does not."""
        if (adapter := self._adapter) is None:
            return None

        def prove() -> tuple[list[str], str | None]:
            self._settle()
            lacking = self._bring_in()
            new = [replica for replica in self._replicas.present if replica in lacking or not adapter.together]
            if not new or self._inert:
                return [], self._inert
            failures = self._ask(new, partial(self._disproof, adapter))
            return list(map(str, failures)), next(filter(None, failures.values()), None)

        newcomers, failure = self._policy.ranks_of(model).first(prove, tuple[list[str], str | None])
        if failure is None:
            return newcomers
        self._inert = None
        self._merge_instead(model, MismatchError(failure), merges)
        return None

    def _disproof(self, adapter: Adapter, server: Control) -> str | None:
        if self._room(server) is None:
            return f"The server at {server.url} takes no adapter. Start it with --enable-lora."
        control = cast(AdapterControl, server)
        if (obstacle := effect.obstacle(control, adapter.shapes)) or self._policy.mode is None:
            return obstacle
        prove = partial(effect.disproof, control, adapter.shapes, scoring.tokens_for(adapter.model))
        if not server.is_paused():
            self._policy.owed_proofs.pop(server.url, None)
            return prove()

        def later() -> str | None:
            self._inert = prove()
            return self._inert

        self._policy.owed_proofs[server.url] = later
        if self._pause is None:
            logger.warning(
                "%s is paused, so it cannot show yet that it computes with an adapter. Call check(model) once it runs.",
                server.url,
            )
        return None

    def _compare(self, model: torch.nn.Module, adapter: Adapter, changed: Collection[str]) -> set[str]:
        """The tensors of the base that a server lacks. Refuses one that cannot be sent them."""
        base, strict = adapter.base, self._policy.mode is not None

        def ask() -> dict[str, BaseAnswer]:
            query = base.query()
            answers = self._ask(self._replicas.present, lambda server: cast(AdapterControl, server).read_base(query))
            return {self._replicas.all[replica].url: answer for replica, answer in answers.items()}

        try:
            answers = self._policy.ranks_of(model).first(ask, dict[str, BaseAnswer])
        except MismatchError as error:
            if strict:
                raise MismatchError(f"The base under the adapter does not fit the server's. {error}") from error
            answers = {}
        adapter.together = [each for answer in answers.values() for each in answer.together] or [list(base.tensors)]
        adapter.inexact = base.is_quantised or any(answer.noise for answer in answers.values())
        lacking: set[str] = set()
        for (url, answer), unlike in zip(answers.items(), base.unlike(list(answers.values()), changed), strict=True):
            if answer.lost and not (base.is_quantised or answer.calibrated):
                lacking |= base.tensors.keys() - set(answer.spare)
            elif refusal := _refusal(url, answer, unlike, adapter.inexact, changed):
                if strict or answer.lost:
                    raise MismatchError(printable(refusal))
            else:
                lacking |= unlike.keys()
        return lacking

    def _ask(self, replicas: Collection[Hashable], question: Callable[[Control], T]) -> dict[Hashable, T]:
        """The answers of those that give one. As many others are left out as `min_servers` allows."""
        answers = {}
        for replica in replicas:
            try:
                answers[replica] = question(self._replicas.all[replica])
            except (PeerLostError, DeadlineError) as error:
                if self._replicas.spare <= 0:
                    raise
                self._replicas.absent[replica] = error
                if self._sender:
                    self._sender.disconnect(replica)
        return answers

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._hang_up()  # so that the next sync asks every server again
            raise


def _refusal(
    url: str, answer: BaseAnswer, unlike: dict[str, str], inexact: bool, changed: Collection[str]
) -> str | None:
    if answer.lost:
        return (
            f"The base of the server at {url} holds part of a version, or was discarded when it slept, and a quantised "
            "one cannot be sent. Restart the server."
        )
    if absent := [name for name, verdict in unlike.items() if verdict == "absent"]:
        return (
            f"The receiving model has no place for {some(absent)}, in the base under the adapter. Check that {url} "
            "holds the same model, or leave that out with `exclude`."
        )
    if not (unlike and inexact):
        return None
    cause = "were changed in the trainer" if unlike.keys() & set(changed) else "are not those of the same checkpoint"
    return (
        f"The server at {url} would compute another policy from this adapter, as its base is not the trainer's: "
        f"{some(list(unlike))} {cause}. One side is quantised, so they cannot be sent. Give both the same checkpoint, "
        "saving the trainer's base first if you have changed it."
    )


def _with_partners(names: set[str], together: Sequence[Sequence[str]], base: Base) -> list[str]:
    """A server rebuilds a whole layer to load any part of it."""
    wanted: set[str] = set()
    while more := [each for each in together if not (names | wanted).isdisjoint(each) and not wanted >= set(each)]:
        wanted = wanted.union(*more)
    return [name for name in base.tensors if name in wanted]


def _merge(model: torch.nn.Module) -> Weights:
    from crosscard.integrations.peft.merged import MergedWeights  # which imports PEFT

    return MergedWeights(model)
