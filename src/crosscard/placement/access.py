"""Gives the trainer its servers' keys, and an SGLang server the admin key without which it takes no weights."""

from crosscard.cards import apply_changes
from crosscard.errors import UsageError
from crosscard.placement.host import Host
from crosscard.placement.keys import ADMIN_FLAG, FLAG, SGLANG_ADMIN_KEY, SGLANG_KEY, VARIABLES, VLLM_KEY, keys_in
from crosscard.placement.request import Request, Role
from crosscard.placement.server import Additions


def require_admin_key(role: Role, request: Request, host: Host, additions: Additions) -> None:
    if _accepted(role, host)[SGLANG_ADMIN_KEY]:
        return
    if request.trainer is None:
        raise UsageError(
            f"SGLang takes weights only from a holder of its admin key, and {role.name} has none. Set "
            f"{SGLANG_ADMIN_KEY} to the same secret here and for the trainer."
        )
    additions.env[SGLANG_ADMIN_KEY] = _admin_key(request, host)


def hand_to_trainer(trainer: Role, request: Request, host: Host, additions: Additions) -> None:
    """A variable that the trainer's own command sets or removes is left to it."""
    accepted = [_accepted(role, host) for role in request.servers]
    for role, keys in zip(request.servers, accepted, strict=True):
        if role.sglang and not keys[SGLANG_ADMIN_KEY]:
            keys[SGLANG_ADMIN_KEY] = [_admin_key(request, host)]
    for variable in VARIABLES:
        lists = [keys[variable] for keys in accepted if keys[variable]]
        if not lists or variable in trainer.command.env:
            continue
        shared = [key for key in lists[0] if all(key in each for each in lists)]
        if not shared:
            additions.notes.append(f"the servers share no key, so crosscard sets no {variable} for the trainer")
        elif host.environ.get(variable) not in shared:
            additions.env[variable] = shared[0]


def key_for(server: Role, request: Request, host: Host) -> str | None:
    """The key with which to ask a server about its weights."""
    keys = _accepted(server, host)
    return next(iter(keys[VLLM_KEY] + keys[SGLANG_ADMIN_KEY]), _admin_key(request, host) if server.sglang else None)


def _admin_key(request: Request, host: Host) -> str:
    """The one that another role was given, or else a new one."""
    return next((key for role in request.roles for key in _accepted(role, host)[SGLANG_ADMIN_KEY]), host.new_key)


def _accepted(role: Role, host: Host) -> dict[str, list[str]]:
    """The keys that the server will take, by the variable in which a client looks for each. A flag wins."""
    typed, environ = keys_in(role.command.argv), apply_changes(host.environ, role.command.env)

    def given(flag: str, variable: str) -> list[str]:
        return typed.get(flag) or typed.get(variable) or list(filter(None, [environ.get(variable)]))

    return {
        VLLM_KEY: [] if role.sglang else given(FLAG, VLLM_KEY),
        SGLANG_KEY: typed.get(FLAG, [])[:1] if role.sglang else [],
        SGLANG_ADMIN_KEY: [] if role.vllm else given(ADMIN_FLAG, SGLANG_ADMIN_KEY)[:1],
    }
