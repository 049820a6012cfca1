"""Which servers are worth starting again: those that a trainer has begun to use, and so can catch up."""

import time
from contextlib import suppress

import msgspec

from crosscard.placement.role_process import RoleProcess

ROUTE = "/v1/crosscard"
LOOK = b'{"type":"Look"}'
_EVERY_SECONDS = 0.25
_ANSWER_SECONDS = 2


class _Status(msgspec.Struct):
    version: object = None
    trainer: bool = False


class _Answer(msgspec.Struct):
    status: _Status


class Restarts:
    """`limit` is for the whole run."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._in_use: dict[str, bool] = {}
        """Each server that need not be asked again."""
        self._next_look = 0.0

    def look(self, roles: list[RoleProcess]) -> None:
        """A trainer connects before its first sync, so counting that too, no sync falls between two looks."""
        from crosscard.http_client import request  # a plan needs no HTTP library

        if not self.limit or time.monotonic() < self._next_look:
            return
        for role in roles:
            if not (role.plan.takes_weights and role.plan.endpoint) or role.name in self._in_use:
                continue
            with suppress(OSError, msgspec.MsgspecError):
                url = role.plan.endpoint.url + ROUTE
                reply = request("POST", url, _ANSWER_SECONDS, json=LOOK, key=role.plan.key, verify=False)
                if 400 <= reply.status < 500 or reply.status == 501:  # crosscard is not in it
                    self._in_use[role.name] = False
                elif (status := msgspec.json.decode(reply.content, type=_Answer).status).version or status.trainer:
                    self._in_use[role.name] = True
        self._next_look = time.monotonic() + _EVERY_SECONDS

    def applies_to(self, role: RoleProcess) -> bool:
        """A start that never became healthy is a failure at start-up, whatever came before it."""
        return self._in_use.get(role.name, False) and role.healthy_by is None
