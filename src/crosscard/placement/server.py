"""The flags and variables that a server needs for weight sync and for TRL. What the user gave is kept."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from crosscard.cards import Card
from crosscard.errors import UsageError
from crosscard.placement.endpoint import LOOPBACK, HttpEndpoint
from crosscard.placement.intel_builds import NEEDS, Need
from crosscard.placement.names import Device
from crosscard.placement.request import Role
from crosscard.placement.vllm_command import VllmCommand, read_flags
from crosscard.placement.vllm_install import VllmInstall

BACKEND = "crosscard"
EXTENSION = "crosscard.integrations.vllm.extension.WorkerExtension"
BENCH_EXTENSION = "crosscard.bench.vllm.older.WorkerExtension"
DEFAULT_PORT = 8000
_DEV_MODE = "VLLM_SERVER_DEV_MODE"
SGLANG_PORT = 30000
_MAX_LORA_RANK = 64  # vLLM's own is 16
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes, besides 1


class Additions(msgspec.Struct):
    """What to add to a role's command, and what to tell the user about it."""

    flags: list[str] = []
    env: dict[str, str | None] = {}
    notes: list[str] = []


def asks_for_sync(vllm: VllmCommand) -> bool:
    return vllm.transfer_backend == BACKEND or vllm.flags.get("worker-extension-cls") in (EXTENSION, BENCH_EXTENSION)


def default_port(role: Role) -> int:
    return SGLANG_PORT if role.sglang else DEFAULT_PORT


def named_port(role: Role) -> int | None:
    if role.server is None:
        text = read_flags(role.command.argv).get("port", "")
        return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536 else None
    if "port" not in role.server.flags:
        return None
    port = role.server.number("port", DEFAULT_PORT)
    if port > 65535:
        raise UsageError(f"The server's --port is {port}. Give one from 1 to 65535.")
    return port


def listen(role: Role, port: int, additions: Additions) -> HttpEndpoint | None:
    """Where the server will listen, or None when it has no TCP port that we know of."""
    if role.server is None:
        return HttpEndpoint(read_flags(role.command.argv).get("host", LOOPBACK), port) if named_port(role) else None
    flags = role.server.flags
    if flags.keys() & {"headless", "uds", "grpc"}:
        return None
    if "host" not in flags:
        additions.flags += ["--host", LOOPBACK]
    if "port" not in flags and port != default_port(role):
        additions.flags += ["--port", str(port)]
    health = "/ready" if role.sglang else "/health"  # SGLang's /health generates a token
    return HttpEndpoint(flags.get("host", LOOPBACK), port, "ssl-certfile" in flags, health)


def open_development_routes(
    name: str, vllm: VllmCommand, endpoint: HttpEndpoint | None, environ: Mapping[str, str], additions: Additions
) -> None:
    """A sync needs none of them. Sleep mode, and a backend of vLLM's own, have no other routes."""
    called_for = "enable-sleep-mode" in vllm.flags or vllm.transfer_backend not in (None, BACKEND)
    if called_for and _DEV_MODE not in environ:
        additions.env[_DEV_MODE] = "1"
    has_key = "api-key" in vllm.flags or environ.get("VLLM_API_KEY")
    guarded = has_key and vllm.transfer_backend in (None, BACKEND)
    if (
        environ.get(_DEV_MODE, additions.env.get(_DEV_MODE)) == "1"
        and endpoint
        and not (endpoint.on_loopback or guarded)
    ):
        additions.notes.append(f"anyone who can reach {endpoint.host}:{endpoint.port} can pause {name}")


def enable_sync(vllm: VllmCommand, install: VllmInstall | None, device: Device, additions: Additions) -> None:
    if not asks_for_sync(vllm):
        _add_receiver(vllm, install, device, additions)
    elif vllm.transfer_backend == BACKEND and install and not install.has_transfer_api:
        raise UsageError(
            f"vLLM {install.version} takes no plugin's backend in --weight-transfer-config. Leave the flag out, and "
            "crosscard adds its worker extension."
        )
    release = install.release if install else ()
    # From 0.34, a limit of -1 reserves card memory for the whole vocabulary's log-probabilities. TRL asks for 100.
    wanted = {"logprobs-mode": "processed_logprobs", "max-logprobs": "100" if release >= (0, 34) else "-1"}
    for flag, value in wanted.items():
        if flag not in vllm.flags:
            additions.flags += [f"--{flag}", value]
    if (mode := vllm.flags.get("logprobs-mode", "processed_logprobs")) != "processed_logprobs":
        additions.notes.append(f"keeping --logprobs-mode {mode}, though TRL expects processed_logprobs")
    # TRL sends multimodal prompts to the routes that this switch adds.
    if release >= (0, 30) and not vllm.flags.keys() & {"enable-scale-out", "no-enable-scale-out"}:
        additions.flags.append("--enable-scale-out")


def _add_receiver(vllm: VllmCommand, install: VllmInstall | None, device: Device, additions: Additions) -> None:
    if (backend := vllm.transfer_backend) is not None:
        if backend == "nccl" and device != Device.CUDA:
            raise UsageError(
                f"The server's --weight-transfer-config names the backend 'nccl', which cannot run on {device}. "
                "Leave the flag out, and crosscard adds its own backend."
            )
        additions.notes.append(f"keeping the weight-transfer backend {backend!r}, so crosscard will not sync weights")
    elif install is None or install.has_transfer_api:
        additions.flags += ["--weight-transfer-config", f'{{"backend": "{BACKEND}"}}']
    elif extension := vllm.flags.get("worker-extension-cls"):
        raise UsageError(
            f"vLLM {install.version} syncs through --worker-extension-cls {EXTENSION}, and takes only one such "
            f"class, but the command names {extension}. Drop that flag, or use a newer vLLM."
        )
    else:
        additions.flags += ["--worker-extension-cls", EXTENSION]


def enable_lora(name: str, vllm: VllmCommand, trainer: Role | None, device: Device, additions: Additions) -> None:
    if "no-enable-lora" in vllm.flags:
        raise UsageError(f"--lora needs --enable-lora, but {name} has --no-enable-lora. Drop one of the two.")
    if "enable-lora" not in vllm.flags:
        additions.flags.append("--enable-lora")
    if "max-lora-rank" in vllm.flags:
        return
    asked = trainer.trl_settings().get("lora-r", "") if trainer else ""
    if re.fullmatch(r"[0-9]{1,6}", asked):
        rank = next((rank for rank in _LORA_RANKS if rank >= int(asked)), _LORA_RANKS[-1])
        additions.notes.append(f"{name} gets --max-lora-rank {rank}, for the trainer's lora_r {asked}")
    else:
        rank = _MAX_LORA_RANK
        if device == Device.XPU:
            additions.notes.append(
                f"{name} gets --max-lora-rank {rank}. Intel's kernels compute every rank up to that, so give it a "
                "lower one if your adapter fits"
            )
    additions.flags += ["--max-lora-rank", str(rank)]


def choose_dtype(name: str, vllm: VllmCommand, cards: Sequence[Card], additions: Additions) -> None:
    """vLLM refuses bfloat16 on the Arc A770, and would pick it for nearly every checkpoint."""
    on_a770 = any("a770" in card.name.lower() for card in cards)  # vLLM's own test
    if on_a770 and vllm.flags.get("dtype") not in ("float", "float32"):
        _use_float16(name, vllm, "vLLM refuses bfloat16 on an Arc A770", additions)


def meet_needs(
    name: str, vllm: VllmCommand, install: VllmInstall, syncs: bool, environ: Mapping[str, str], additions: Additions
) -> None:
    """Add what the installed build needs for this run. Call it once `additions` has any --enable-lora."""
    adapts = syncs and ("enable-lora" in vllm.flags or "--enable-lora" in additions.flags)
    sent = {None: True, "adapter": adapts, "weights": syncs}  # an adapter that cannot go alone is merged
    for need in (NEEDS[each] for each in install.needs):
        if not sent[need.sent] or (need.quantizations and vllm.flags.get("quantization") not in need.quantizations):
            continue
        if need.eager:
            _run_eagerly(name, vllm, need.why, additions)
        if need.float16:
            _use_float16(name, vllm, need.why, additions)
        _switch_on(name, need, adapts, environ, additions)


def _run_eagerly(name: str, vllm: VllmCommand, why: str, additions: Additions) -> None:
    if vllm.compiling is None:
        additions.flags.append("--enforce-eager")
        additions.notes.append(f"{name} gets --enforce-eager, as {why}")
        return
    compiles, flag = vllm.compiling
    if compiles:
        raise UsageError(
            f"{name} has {flag}, but {why}. Give it --enforce-eager instead, or drop --lora and --enable-lora to have "
            "the adapter merged."
        )


def _use_float16(name: str, vllm: VllmCommand, why: str, additions: Additions) -> None:
    dtype = vllm.flags.get("dtype", "auto")
    if dtype not in ("auto", "half", "float16"):
        raise UsageError(
            f"{name} has --dtype {dtype}, but {why}. Use --dtype float16. The trainer can keep its own dtype, as the "
            "sync casts."
        )
    if dtype == "auto" and "--dtype" not in additions.flags:
        additions.flags += ["--dtype", "float16"]
        additions.notes.append(f"{name} gets --dtype float16, as {why}")


def _switch_on(name: str, need: Need, adapts: bool, environ: Mapping[str, str], additions: Additions) -> None:
    if off := " ".join(f"{each}={environ[each]}" for each in need.switches if environ.get(each, "1") != "1"):
        # With an adapter, whether it matters depends on the model and on what is sent, which the sync finds out.
        if not adapts:
            raise UsageError(f"{name} has {off}, but {need.why}. Set it to 1, or send an adapter alone with --lora.")
        additions.notes.append(f"keeping {off} for {name}, though {need.why}")
    if unset := [each for each in need.switches if each not in environ]:
        additions.env |= dict.fromkeys(unset, "1")
        additions.notes.append(f"{name} gets {' '.join(f'{each}=1' for each in unset)}, as {need.why}")


def require_plugin(name: str, install: VllmInstall | None, environ: Mapping[str, str], additions: Additions) -> None:
    """Without the plugin, vLLM would ignore its placement and load the model onto the trainer's card."""
    if install is None:
        additions.notes.append(f"cannot see which vLLM {name} runs; assuming a recent one, with crosscard beside it")
    elif not install.has_plugin:
        raise UsageError(
            f"{name} runs vLLM {install.version} from an environment that lacks crosscard, whose plugin it needs. "
            "Install crosscard there too; that changes neither torch nor vLLM."
        )
    allowed = environ.get("VLLM_PLUGINS")
    if allowed is not None and BACKEND not in allowed.split(","):
        additions.env["VLLM_PLUGINS"] = f"{allowed},{BACKEND}".lstrip(",")
