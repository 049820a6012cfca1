"""`crosscard status`"""

from __future__ import annotations

import json
import os
import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from crosscard.cli.server_options import Json, Server, Timeout, require, server_at
from crosscard.redaction import Secrets
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.integrations.vllm.server import VLLMServer

_OF_LAST_SYNC = ("time", "mode", "wire_bytes", "dense_bytes", "verified")


def status(server: Server = None, as_json: Json = False, timeout: Timeout = 10) -> None:
    """Show a running server's version, trainer, pause state and last sync."""
    require("status", "torch")
    facts = Secrets.of([server or ""], os.environ).hide_in(_facts(server_at(server, timeout)))
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for label, text in _rows(facts).items():
        print(f"{label:<10}{printable(text)}".replace("\n", "\\n"))


def _facts(server: VLLMServer) -> dict[str, Any]:
    status = server.inspect()
    version, adapter = status.version, status.adapter.name if status.adapter and status.adapter.in_use else None
    last = status.last_sync and {name: getattr(status.last_sync, name) for name in _OF_LAST_SYNC}
    if last:
        last["time"] = datetime.fromtimestamp(last["time"]).astimezone().isoformat(timespec="seconds")
    return {
        "url": server.url,
        "checkpoint": status.checkpoint,
        "version": version and version.number,
        "run": version and version.run,
        "origin": version and version.origin,
        "age_seconds": version and status.last_sync and round(time.time() - status.last_sync.time, 1),
        "changed": status.changed,
        "trainer": status.trainer,
        "behind": status.behind,
        "paused": status.paused,
        "incomplete": status.torn,
        "failed_check": status.failed_check,
        "asleep": list(status.asleep),
        "route": "adapter" if adapter else "fallback" if status.fallback else last and "direct",
        "adapter": adapter,
        "fallback": status.fallback,
        "last_sync": last,
        "workers": status.workers,
        "vllm_version": status.release,
        "refusal": status.refusal,
        "patches": status.patches,
    }


def _loaded(facts: dict[str, Any]) -> str:
    if facts["incomplete"]:
        return "incomplete, as a sync failed part way"
    if facts["version"] is not None:
        age = timedelta(seconds=max(0, round(facts["age_seconds"])))
        return f"{facts['version']}, of run {facts['run']} ({facts['origin']}), sent {age} ago"
    if facts["changed"]:
        return "none, as something other than a sync has changed the weights"
    return f"the weights that it started with, from {facts['checkpoint']}"


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    asleep = f", asleep ({', '.join(facts['asleep'])})" if facts["asleep"] else ""
    routes = {
        None: "known after the first sync",
        "direct": "straight into the weights",
        "adapter": f'straight into the adapter, which is the model "{facts["adapter"]}"',
        "fallback": f"some or all through vLLM's loader, as {facts['fallback']}",
    }
    rows = {
        "Server": f"{facts['url']}, vLLM {facts['vllm_version']}, {facts['workers']} worker(s)",
        "Version": _loaded(facts),
        "Trainer": ("connected" if facts["trainer"] else "none") + ", and the server is behind it" * facts["behind"],
        "State": ("paused" if facts["paused"] else "running") + asleep,
        "Route": routes[facts["route"]],
        "Last sync": "none",
    }
    if last := facts["last_sync"]:
        size = sizes(last["dense_bytes"], last["wire_bytes"])
        rows["Last sync"] = f"{last['time']}, {last['mode']}, {size}, verified: {last['verified']}"
    if problem := facts["refusal"] or facts["failed_check"]:
        rows["Problem"] = problem
    return rows


def sizes(dense_bytes: int, wire_bytes: int) -> str:
    """What was sent is named only as a saving: a dense sync adds padding and messages, which dwarf a tiny model."""
    from rich.filesize import decimal

    return f"{decimal(dense_bytes)} of weights" + f" sent as {decimal(wire_bytes)}" * (wire_bytes < dense_bytes)
