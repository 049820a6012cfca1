"""What the user asked for, read and checked, with nothing decided yet."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from crosscard.errors import UsageError
from crosscard.placement.command import Command, parse_command
from crosscard.placement.endpoint import HttpEndpoint
from crosscard.placement.names import Layout, Transport
from crosscard.placement.replicas import require_one_model
from crosscard.placement.sglang_command import SglangCommand, read_sglang_command
from crosscard.placement.vllm_command import ServerCommand, VllmCommand, read_config, read_flags, read_vllm_command

TRAINER = "trainer"
SERVER = "server"
SERVICE = "service"


class Role(msgspec.Struct, frozen=True):
    """`cards` ascend, and count within what the environment shows. Only a service can have none.

    `vllm` or `sglang` is set for a command that starts one.
    """

    name: str
    command: Command
    cards: tuple[int, ...]
    vllm: VllmCommand | None = None
    sglang: SglangCommand | None = None
    cards_named: bool = False

    @property
    def kind(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def cards_option(self) -> str:
        return f"--{self.kind}-cards"

    @property
    def server(self) -> ServerCommand | None:
        return self.vllm or self.sglang

    def trl_settings(self) -> dict[str, str]:
        """What a trainer's command gives in TRL's way, as flags or in a YAML file."""
        flags = read_flags(self.command.argv)
        if os.path.isfile(flags.get("config", "")):
            with suppress(UsageError):  # a trainer's file can be in any format
                flags = read_config(flags["config"]) | flags
        return flags


class Request(msgspec.Struct, frozen=True):
    """`sync` asks for weight sync on servers that run alone, and `lora` for adapter sync.

    `server_url` is for a command that does not show it.
    """

    trainer: Role | None
    servers: tuple[Role, ...]
    layout: Layout = Layout.AUTO
    transport: Transport = Transport.AUTO
    sync: bool = False
    server_url: HttpEndpoint | None = None
    lora: bool = False
    services: tuple[Role, ...] = ()
    share_cards: bool = False

    @property
    def roles(self) -> tuple[Role, ...]:
        """In the order in which they start."""
        return (*self.servers, *self.services, *([self.trainer] if self.trainer else []))

    @property
    def on_cards(self) -> tuple[Role, ...]:
        return tuple(role for role in self.roles if role.cards)


def read_request(
    trainer: str | None = None,
    trainer_cards: str | None = None,
    servers: Sequence[str] = (),
    server_cards: Sequence[str] = (),
    *,
    services: Sequence[str] = (),
    service_cards: Sequence[str] = (),
    layout: Layout = Layout.AUTO,
    transport: Transport = Transport.AUTO,
    sync: bool = False,
    server_url: str | None = None,
    share_cards: bool = False,
    lora: bool = False,
) -> Request:
    """Read the options of `crosscard run`. A role with no cards named takes the lowest free ones, trainer first."""
    if trainer is None and not servers:
        raise UsageError("Nothing to run. Give --server 'vllm serve MODEL', --trainer 'python train.py', or both.")
    if trainer is None and trainer_cards is not None:
        raise UsageError(
            f"--trainer-cards {trainer_cards} came with no --trainer. Give the command, or drop the cards."
        )
    if lora and not servers:
        raise UsageError(
            "--lora sets a server up, and there is no --server. Give it to the run that starts the server."
        )
    if server_url is not None and len(servers) > 1:
        raise UsageError("--server-url names one server. With several, give each command its own --port.")

    roles = [
        *_read_roles(TRAINER, [] if trainer is None else [trainer], [] if trainer_cards is None else [trainer_cards]),
        *_read_roles(SERVER, servers, server_cards),
        *_read_roles(SERVICE, services, service_cards),
    ]
    if trainer is not None or sync or lora:
        require_one_model({role.name: role.server for role in roles if role.server and role.kind == SERVER})
    if not share_cards:
        _refuse_overlap(roles)
    roles = _fill_cards(roles)
    return Request(
        trainer=roles[0] if trainer is not None else None,
        servers=tuple(role for role in roles if role.kind == SERVER),
        services=tuple(role for role in roles if role.kind == SERVICE),
        share_cards=share_cards,
        layout=layout,
        transport=transport,
        sync=sync or lora,
        server_url=None if server_url is None else HttpEndpoint.from_url(server_url),
        lora=lora,
    )


def _read_roles(kind: str, commands: Sequence[str], cards: Sequence[str]) -> Iterator[Role]:
    option = f"--{kind}-cards"
    if cards and len(cards) != len(commands):
        hint = f", or {option} none" if kind == SERVICE else ""
        raise UsageError(
            f"Got {len(commands)} --{kind} and {len(cards)} {option}. Give one {option} for each {kind}, with a comma "
            f"between its cards: {option} 1,2{hint}."
        )
    for number, (text, typed) in enumerate(itertools.zip_longest(commands, cards), start=1):
        command = parse_command(text)
        vllm = None if kind == TRAINER else read_vllm_command(command.argv)
        sglang = None if kind == TRAINER or vllm else read_sglang_command(command.argv)
        none = typed is None or (kind == SERVICE and typed.strip().lower() == "none")
        name = kind if number == 1 else f"{kind}{number}"
        yield Role(name, command, () if none else _parse_cards(option, typed), vllm, sglang, typed is not None)


def _parse_cards(option: str, text: str) -> tuple[int, ...]:
    cards: list[int] = []
    for entry in re.split(r"\s*,\s*|\s+", text.strip().removesuffix(",")):
        span = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", entry)
        if span is None or int(span[2] or span[1]) < int(span[1]):
            raise UsageError(f"{option} is {text!r}. Give indices from 0 to 999, such as 1, 2,3 or 0-3.")
        cards += range(int(span[1]), int(span[2] or span[1]) + 1)
        if len(set(cards)) < len(cards):
            raise UsageError(f"{option} {text} names a card twice. Name each once.")
    return tuple(sorted(cards))


def _refuse_overlap(roles: Sequence[Role]) -> None:
    for first, second in itertools.combinations(roles, 2):
        if shared := sorted(set(first.cards) & set(second.cards)):
            raise UsageError(
                f"The cards of {first.name} and {second.name} overlap: both have index {join_cards(shared)}. "
                "Give each role cards of its own; `crosscard devices` lists them. To share one, pass --share-cards.",
                finding="sync-same-device",
            )


def _fill_cards(roles: Sequence[Role]) -> list[Role]:
    taken = {card for role in roles for card in role.cards}
    free = (card for card in itertools.count() if card not in taken)
    filled = []
    for role in roles:
        wanted = min(max(role.server.workers, 1), 1000) if role.server else int(role.kind != SERVICE)
        filled.append(
            role if role.cards_named else msgspec.structs.replace(role, cards=tuple(itertools.islice(free, wanted)))
        )
    return filled


def join_cards(cards: Sequence[object]) -> str:
    return ",".join(map(str, cards))
