"""The flags and variables that an SGLang server needs. What the user gave is kept."""

from crosscard.cards import apply_changes
from crosscard.errors import UsageError
from crosscard.placement import access
from crosscard.placement.host import Host
from crosscard.placement.names import Device
from crosscard.placement.request import Request, Role
from crosscard.placement.server import BACKEND, Additions
from crosscard.placement.sglang_command import SglangCommand

# The plugin refuses these too, but only once the model has loaded.
_ONE_EACH = ("dp-size", "pp-size", "attn-dp-size", "tokenizer-worker-num")


def set_up(role: Role, sglang: SglangCommand, request: Request, host: Host, syncs: bool, additions: Additions) -> None:
    device = sglang.flags.get("device", host.device)
    if device != host.device:
        raise UsageError(
            f"{role.name} has --device {device}, but this run is on {host.device}. Drop it, and give --device to "
            "`crosscard run`."
        )
    if host.device == Device.CPU:
        additions.env["SGLANG_USE_CPU_ENGINE"] = "1"
        if "device" not in sglang.flags:
            additions.flags += ["--device", "cpu"]
    elif sglang.workers < len(role.cards):
        additions.notes.append(f"{role.name} has {len(role.cards)} cards but uses {sglang.workers}; see --tp-size")
    if request.lora:
        additions.notes.append(f"{role.name} is SGLang, which gets the adapter merged into its weights: no flag needed")
    if not syncs:
        return
    for flag in _ONE_EACH:
        if (size := sglang.number(flag, 1)) > 1:
            advice = "Repeat --server for replicas" if flag == "dp-size" else "Drop it"
            raise UsageError(f"{role.name} has --{flag} {size}, and crosscard syncs SGLang only with 1. {advice}.")
    _require_plugin(role, host, additions)
    access.require_admin_key(role, request, host, additions)


def _require_plugin(role: Role, host: Host, additions: Additions) -> None:
    name, install = role.name, host.sglang.get(role.name)
    if install is None:
        additions.notes.append(f"cannot see which SGLang {name} runs; assuming a recent one, with crosscard beside it")
    elif not install.has_route:
        raise UsageError(
            f"{name} runs SGLang {install.version}, which lacks /plugin_weight_update. Use 1.0.1 or later."
        )
    elif not install.has_plugin:
        raise UsageError(
            f"{name} runs SGLang {install.version} from an environment that lacks crosscard, whose plugin it needs. "
            "Install crosscard there too; that changes neither torch nor SGLang."
        )
    allowed = apply_changes(host.environ, role.command.env).get("SGLANG_PLUGINS")
    if allowed and BACKEND not in allowed.replace(" ", "").split(","):  # an empty list allows all
        additions.env["SGLANG_PLUGINS"] = f"{allowed},{BACKEND}"
