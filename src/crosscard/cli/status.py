"""`crosscard status`"""

from __future__ import annotations

import json
import os
from datetime import datetime
from typing import TYPE_CHECKING, Any

from crosscard.cli.server_options import Json, Server, Timeout, control_of, require
from crosscard.errors import UsageError
from crosscard.redaction import Secrets
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.integrations.vllm.server import VLLMControl


def status(server: Server = None, as_json: Json = False, timeout: Timeout = 10) -> None:
    """Show a running server's version, pause state and last sync."""
    require("status", "torch")
    facts = Secrets.of([server or ""], os.environ).hide_in(_facts(control_of(server, timeout)))
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for label, text in _rows(facts).items():
        print(f"{label:<10}{printable(text)}".replace("\n", "\\n"))


def _facts(control: VLLMControl) -> dict[str, Any]:
    import msgspec

    from crosscard.protocol import fallback_of

    try:
        control.inspect()
    except UsageError:
        if not hasattr(control, "status"):  # else the workers refuse a sync, which is worth showing
            raise
    workers = control.statuses()
    first, fallback = workers[0], fallback_of(workers)
    failed = next((each.failed_check for each in workers if each.failed_check), None)
    torn = (any(each.torn for each in workers) and not failed) or len({each.version for each in workers}) > 1
    adapter = first.adapter.name if first.adapter and first.adapter.in_use else None
    last = first.last_sync and msgspec.structs.asdict(first.last_sync)
    if last:
        last["time"] = datetime.fromtimestamp(last["time"]).astimezone().isoformat(timespec="seconds")
    return {
        "url": control.url,
        "version": None if torn else first.version,
        "paused": control.is_paused(),
        "incomplete": torn,
        "failed_check": failed,
        "asleep": sorted({tag for each in workers for tag in each.asleep}),
        "route": "adapter" if adapter else "fallback" if fallback else last and "direct",
        "adapter": adapter,
        "fallback": fallback,
        "last_sync": last,
        "workers": control.workers or len(workers),
        "vllm_version": first.vllm_version,
        "refusal": next((each.refusal for each in workers if each.refusal), None),
        "patches": first.patches,
    }


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    version = "the weights that it started with" if facts["version"] is None else str(facts["version"])
    asleep = f", asleep ({', '.join(facts['asleep'])})" if facts["asleep"] else ""
    routes = {
        None: "known after the first sync",
        "direct": "straight into the weights",
        "adapter": f'straight into the adapter, which is the model "{facts["adapter"]}"',
        "fallback": f"some or all through vLLM's loader, as {facts['fallback']}",
    }
    rows = {
        "Server": f"{facts['url']}, vLLM {facts['vllm_version']}, {facts['workers']} worker(s)",
        "Version": "incomplete, as a sync is under way or failed part way" if facts["incomplete"] else version,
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
