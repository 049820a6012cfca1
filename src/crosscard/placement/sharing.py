"""Roles that share a card, or the CPU: which cards they take, and how much memory a server gets."""

from msgspec.structs import replace

from crosscard.cards import apply_changes
from crosscard.placement.host import Host
from crosscard.placement.request import Request, Role
from crosscard.placement.server import Additions

_BESIDE_A_TRAINER = 0.3  # as TRL gives a vLLM in the trainer's own process
_ALL = 0.9


def fit_cards(request: Request, host: Host) -> Request:
    """Where the cards run out, a role that named none starts again from the first."""
    count = len(host.inventory.visible) if host.inventory and request.share_cards else 0

    def fitted(role: Role) -> Role:
        if role.cards_named or not count:
            return role
        return replace(role, cards=tuple(sorted({card % count for card in role.cards})))

    trainer = request.trainer and fitted(request.trainer)
    servers, services = (tuple(map(fitted, roles)) for roles in (request.servers, request.services))
    return replace(request, trainer=trainer, servers=servers, services=services)


def share_memory(role: Role, request: Request, host: Host, additions: Additions) -> None:
    """A server would take nearly all of a card, or on the CPU of the host's memory, which every role shares.

    On a card, vLLM asks that its share be free even when its cache's size is given, so a restart needs this then too.
    """
    flag = "gpu-memory-utilization" if role.vllm else "mem-fraction-static"
    if role.server is None or flag in role.server.flags:
        return
    if not request.share_cards and (host.inventory or _sizes_its_cache(role, host)):
        return
    sharers = [each for each in request.roles if host.inventory is None or set(each.cards) & set(role.cards)]
    if len(sharers) < 2:
        return
    share = f"{min(_BESIDE_A_TRAINER, _ALL / len(sharers)) if request.trainer in sharers else _ALL / len(sharers):.2g}"
    others = " and ".join(each.name for each in sharers if each is not role)
    additions.flags += [f"--{flag}", share]
    additions.notes.append(f"{role.name} gets --{flag} {share}, to leave room for {others}")


def _sizes_its_cache(role: Role, host: Host) -> bool:
    if role.sglang:
        return "max-total-tokens" in role.sglang.flags
    by_flag = role.vllm and any(flag.startswith("kv-cache-mem") for flag in role.vllm.flags)
    return bool(by_flag or apply_changes(host.environ, role.command.env).get("VLLM_CPU_KVCACHE_SPACE"))
