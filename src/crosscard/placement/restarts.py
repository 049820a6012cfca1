"""Which servers are worth starting again: those that a trainer has begun to use, and so can catch up."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crosscard.placement.role_process import RoleProcess

_LOOK = {"type": "Look"}
# How vLLM and SGLang take that call, and where each puts the answer. A script may hide which of the two it starts.
_WAYS: tuple[tuple[str, object, Callable[[Any], Any]], ...] = (
    ("/v1/crosscard", _LOOK, lambda reply: reply),
    ("/plugin_weight_update", {"handler": "crosscard", "payload": _LOOK}, lambda reply: json.loads(reply["message"])),
)
_EVERY_SECONDS = 0.25
_ANSWER_SECONDS = 2


class Restarts:
    """`limit` is for the whole run."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._in_use: set[str] = set()
        self._ways = defaultdict[str, list[Any]](lambda: list(_WAYS))
        """For each server, those that it has not refused."""
        self._next_look = 0.0

    def look(self, roles: list[RoleProcess]) -> None:
        """A trainer connects before its first sync, so counting that too, no sync falls between two looks."""
        from crosscard.http_client import request  # a plan needs no HTTP library

        if not self.limit or time.monotonic() < self._next_look:
            return
        for role in roles:
            ways, endpoint = self._ways[role.name], role.plan.endpoint
            if not (role.plan.takes_weights and endpoint and ways) or role.name in self._in_use:
                continue
            route, call, answer_in = ways[0]
            body, key = json.dumps(call).encode(), role.plan.key
            with suppress(OSError, ValueError, LookupError, TypeError):  # it may be any program
                reply = request("POST", endpoint.url + route, _ANSWER_SECONDS, json=body, key=key, verify=False)
                if 400 <= reply.status < 500 or reply.status == 501:
                    del ways[0]
                elif (status := answer_in(json.loads(reply.content))["status"])["version"] or status["trainer"]:
                    self._in_use.add(role.name)
        self._next_look = time.monotonic() + _EVERY_SECONDS

    def applies_to(self, role: RoleProcess) -> bool:
        """A start that never became healthy is a failure at start-up, whatever came before it."""
        return role.name in self._in_use and role.healthy_by is None
