"""Takes PEFT models, and gives the adapter alone or merged into the base."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from crosscard.errors import DeadlineError, MismatchError, PeerLostError, UsageError, tag, untagged
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter, has_adapters, tuner_layers
from crosscard.integrations.peft.base import Base
from crosscard.policy.adapter import AdapterTensors
from crosscard.policy.base import BaseAnswer
from crosscard.protocol import ReadBase
from crosscard.sync.format.manifest import parse_dtype, some
from crosscard.sync.modules import plain_state_of
from crosscard.sync.sender.source import Weights
from crosscard.text import printable
from crosscard.trainer import effect, scoring
from crosscard.trainer.converter import Converter
from crosscard.trainer.member import Member
from crosscard.trainer.names import unwrapped

T = TypeVar("T")

logger = logging.getLogger("crosscard")


class LoraConverter(Converter):
    """A server is sent an adapter alone only once it has shown that it computes with one, over the trainer's base."""

    _adapter: Adapter | None = None
    _merged: tuple[torch.nn.Module, Weights] | None = None
    _dtype = torch.float32
    _inert: str | None = None
    """How a server failed a proof that had to wait until after a sync."""

    def let_go(self) -> None:
        self._adapter = self._merged = self._inert = None

    def sends_adapter_of(self, model: torch.nn.Module) -> bool:
        """Whether that is so. If not, the caller merges."""
        model = unwrapped(model)
        return self._takes(model, merges=False) and self._newcomers(model, merges=False) is not None

    def convert(self, weights: Weights) -> Weights:
        if isinstance(weights, torch.nn.Module) and not (self._adapter or self._merged):
            weights = plain_state_of(unwrapped(weights), unless=tuner_layers()) or weights  # one walk in place of two
        if isinstance(weights, torch.nn.Module) and self._takes(model := unwrapped(weights)):
            if self._adapter is not None and (tensors := self._alone(model, self._adapter)) is not None:
                return tensors
            self._merged = self._merged or (model, _merge(model))
            return super().convert(self._merged[1])
        self._adapter = self._merged = None
        return super().convert(weights)

    def can_repeat(self) -> bool:
        return self._adapter is not None and self._adapter.copy is not None

    def last_adapter(self, members: Sequence[Member[Any]]) -> AdapterTensors:
        adapter = self._adapter
        if adapter is None or adapter.copy is None or (flags := adapter.base.look()()) is None or any(flags):
            raise UsageError("The adapter that was last sent cannot be sent again, as its base has changed since.")
        for member in members:
            if member.proved is not adapter and (failure := self._disproof(adapter, member)):
                raise MismatchError(failure)
        return self._with_base(adapter, adapter.copy, self._compare(adapter, members, changed=()), members)

    def _takes(self, model: torch.nn.Module, merges: bool = True) -> bool:
        """Whether `model` is PEFT's. If so, `_adapter` is its adapter, or None where that is to be merged."""
        last = self._adapter
        if (last and last.model is model and last.is_current()) or (self._merged and self._merged[0] is model):
            return True
        if not has_adapters(model):
            return False
        self._adapter = self._merged = None
        self._policy.check_next()
        if self.lora != "merge" and self._policy.ranks_of(model).first(self._have_room, bool):
            try:
                self._adapter = Adapter(model, self._policy.names.name_of, self._timeout)
                self._policy.base_noise = self._adapter.base.noise
            except NotAnAdapter as obstacle:
                self._merge_instead(model, UsageError(f"The adapter cannot be sent alone: {obstacle}."), merges)
        return True

    def _have_room(self) -> bool:
        self._muster()
        rooms = {member.url: member.server.status.adapter for member in self._fleet.present}
        lacking = [url for url, room in rooms.items() if room is None]
        if lacking and self.lora == "adapter":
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
        if self.lora == "adapter":
            raise type(why)(f"{told} With lora='auto' or 'merge', it is merged into the weights.")
        try:
            self._merged = (model, _merge(model)) if merges else None
        except UsageError:
            raise type(why)(f"{told} Nor can it be merged, as the base is quantised or PEFT has no way to.") from None
        logger.warning("%s So it is merged into the weights.", untagged(told))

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
            lacking = self._compare(adapter, self._fleet.present, changed)
        else:
            lacking = changed
        base.accept()
        return self._with_base(adapter, tensors, lacking, self._fleet.present)

    def _with_base(
        self, adapter: Adapter, tensors: AdapterTensors, lacking: set[str], members: Sequence[Member[Any]]
    ) -> AdapterTensors:
        for member in members:
            member.proved = adapter
        if not lacking or not (names := _with_partners(lacking, adapter.together, adapter.base)):
            return tensors
        logger.warning("The server's base is not the trainer's, so it is sent %s.", printable(some(names)))
        both = AdapterTensors(tensors | {name: adapter.base.tensors[name] for name in names})
        both.of_base = names
        return both

    def _newcomers(self, model: torch.nn.Module, merges: bool) -> list[str] | None:
        """The servers that have yet to be sent this adapter, each proved to compute with it. None if one does not."""
        if (adapter := self._adapter) is None:
            return None

        def prove() -> tuple[list[str], str | None]:
            self._muster()
            new = [member for member in self._fleet.present if member.proved is not adapter]
            if not new or self._inert:
                return [], self._inert
            failures = self._ask(new, partial(self._disproof, adapter))
            return list(failures), next(filter(None, failures.values()), None)

        newcomers, failure = self._policy.ranks_of(model).first(prove, tuple[list[str], str | None])
        if failure is None:
            return newcomers
        self._inert = None
        self._merge_instead(model, MismatchError(failure), merges)
        return None

    def _disproof(self, adapter: Adapter, member: Member[Any]) -> str | None:
        if member.server.status.adapter is None:
            return f"The server at {member.url} takes no adapter. Start it with --enable-lora."
        if (obstacle := effect.obstacle(member, adapter.shapes)) or self._policy.mode is None:
            return obstacle
        prove = partial(effect.disproof, member, adapter.shapes, scoring.tokens_for(adapter.model))
        if not member.server.inspect().paused:
            self._policy.owed_proofs.pop(member.url, None)
            return prove()

        def later() -> str | None:
            self._inert = prove()
            return self._inert

        self._policy.owed_proofs[member.url] = later
        if not self._pauses:
            logger.warning(
                "%s is paused, so it cannot show yet that it computes with an adapter. Call check(model) once it runs.",
                member.url,
            )
        return None

    def _compare(self, adapter: Adapter, members: Sequence[Member[Any]], changed: Collection[str]) -> set[str]:
        """The tensors of the base that a server lacks. Refuses one that cannot be sent them."""
        base, strict = adapter.base, self._policy.mode is not None

        def ask() -> dict[str, BaseAnswer]:
            call = ReadBase(base.query())
            return self._ask(members, lambda member: member.ask(call, "read its base").of_base or BaseAnswer())

        try:
            answers = self._policy.ranks_of(adapter.model).first(ask, dict[str, BaseAnswer])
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

    def _ask(self, members: Sequence[Member[Any]], question: Callable[[Member[Any]], T]) -> dict[str, T]:
        """By URL, the answers of those that give one. As many others are left out as `min_servers` allows."""
        answers = {}
        for member in members:
            try:
                answers[member.url] = question(member)
            except (PeerLostError, DeadlineError) as error:
                if not self._fleet.leave_out(member, error):
                    raise
        return answers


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
            "holds the same model, or leave that out with `exclude`." + tag("sync-name-mismatch")
        )
    if not (unlike and inexact):
        return None
    cause = "were changed in the trainer" if unlike.keys() & set(changed) else "are not those of the same checkpoint"
    return (
        f"The server at {url} would compute another policy from this adapter, as its base is not the trainer's: "
        f"{some(list(unlike))} {cause}. One side is quantised, so they cannot be sent. Give both the same checkpoint, "
        "saving the trainer's base first if you have changed it." + tag("sync-policy-mismatch")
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
