"""Decides each role's command and environment. Nothing here touches the host."""

import itertools
import os
from collections.abc import Mapping

import msgspec

from crosscard.cards import apply_changes
from crosscard.errors import UsageError
from crosscard.placement import access, layouts, sampling, server, sglang_server, sharing
from crosscard.placement.endpoint import HttpEndpoint
from crosscard.placement.host import Host
from crosscard.placement.names import Device, Layout, Transport
from crosscard.placement.request import SERVER, SERVICE, Request, Role

ADDRESS = "CROSSCARD_ADDRESS"
ALLOW_HIDDEN_PEERS = "CROSSCARD_ALLOW_HIDDEN_PEERS"
_NEEDS_DEVICE = {Transport.XCCL: Device.XPU, Transport.NCCL: Device.CUDA}
_OURS_TO_SET = {
    "CROSSCARD_TRANSPORT": "Use --transport",
    "CROSSCARD_SERVER_URL": "Drop it, as crosscard takes the URL from the server's command",
    "CROSSCARD_SERVICE_URL": "Drop it, as crosscard takes the URL from the service's command",
}


class Choice(msgspec.Struct, frozen=True):
    """A layout and a transport, and why. `env` holds remedies, by role name."""

    layout: Layout
    transport: Transport
    reason: str
    env: Mapping[str, Mapping[str, str | None]] = {}
    hidden_peers_work: bool = False
    """A probe showed that XCCL works between processes that cannot see each other's cards."""


class RolePlan(msgspec.Struct, frozen=True):
    """`env` holds changes to the environment, where None removes a variable."""

    cards: tuple[int, ...]
    command: tuple[str, ...]
    env: dict[str, str | None]
    endpoint: HttpEndpoint | None = None
    takes_weights: bool = False
    key: str | None = None
    """One that its routes accept."""

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return apply_changes(environ, self.env)


class Plan(msgspec.Struct, frozen=True):
    """`folder` is to be made, private, for the run's socket. `notes` are for the user."""

    layout: Layout
    transport: Transport
    roles: dict[str, RolePlan]
    folder: str | None = None
    notes: tuple[str, ...] = ()


def default_choice(request: Request) -> Choice:
    """The choice that needs no probe. A transport left at auto is settled by `plan`."""
    if request.layout != Layout.AUTO:
        return Choice(request.layout, request.transport, "as asked")
    if request.transport == Transport.XCCL:
        return Choice(Layout.INDEX, request.transport, "xccl needs every card visible to every role")
    return Choice(Layout.MASK, request.transport, "the default")


def plan(request: Request, host: Host, choice: Choice) -> Plan:
    """Raises UsageError for a placement that cannot work."""
    layouts.require_cards(request, host)
    _require_transport(request, host, choice)
    address = _given_address(request, host)
    transport = choice.transport
    if transport == Transport.AUTO and not address.startswith("tcp://"):  # over TCP, the sender picks for each peer
        transport = Transport.SHM
    private = not address and any(_syncs(request, role) for role in request.servers)
    if private:
        address = os.path.join(host.folder, "sync")

    roles: dict[str, RolePlan] = {}
    notes: list[str] = []
    ports = _ports(request)
    for role in request.roles:
        placed = layouts.place(role, choice.layout, host)
        additions = server.Additions(layouts.placing_flags(role, choice.layout, host), placed)
        additions.env |= choice.env.get(role.name, {})
        additions.notes += layouts.warn_of_integrated(role, host)
        endpoint = None
        if role is request.trainer:
            environ = apply_changes(host.environ, role.command.env)
            _add_for_trainer(request, environ, transport, roles, additions)
            access.hand_to_trainer(role, request, host, additions)
        elif role.kind == SERVICE:
            endpoint = _add_for_service(host, role, ports[role.name], additions)
        else:
            endpoint = _add_for_server(request, host, role, ports[role.name], address, additions)
        sharing.share_memory(role, request, host, additions)
        if address and (role is request.trainer or _syncs(request, role)):
            additions.env[ADDRESS] = address
        if transport == Transport.XCCL and _hidden_peers_allowed(request, host, choice):
            additions.env[ALLOW_HIDDEN_PEERS] = "1"
        _refuse_clash(role, additions.env)
        # Behind a pipe, Python would hold output back, and lose it in a crash.
        unbuffered = {} if "PYTHONUNBUFFERED" in host.environ else {"PYTHONUNBUFFERED": "1"}
        env = {**unbuffered, **role.command.env, **additions.env}
        takes_weights = role.kind == SERVER and _syncs(request, role)
        key = access.key_for(role, request, host) if takes_weights else None
        roles[role.name] = RolePlan(
            role.cards, (*role.command.argv, *additions.flags), env, endpoint, takes_weights, key
        )
        notes += additions.notes
    return Plan(choice.layout, transport, roles, host.folder if private else None, tuple(notes))


def _syncs(request: Request, role: Role) -> bool:
    if role.kind == SERVICE:
        return False
    return request.trainer is not None or request.sync or (role.vllm is not None and server.asks_for_sync(role.vllm))


def _refuse_clash(role: Role, env: Mapping[str, str | None]) -> None:
    for name, remedy in _OURS_TO_SET.items():
        if name in env and role.command.env.get(name, env[name]) != env[name]:
            raise UsageError(
                f"The command of {role.name} sets {name}={role.command.env[name] or ''}, but this run needs "
                f"{env[name]}. {remedy}."
            )


def _given_address(request: Request, host: Host) -> str:
    typed = {address for role in request.roles if (address := role.command.env.get(ADDRESS))}
    if len(typed) > 1:
        raise UsageError(f"The commands set {ADDRESS} to {' and '.join(sorted(typed))}. All roles need the same one.")
    return typed.pop() if typed else host.environ.get(ADDRESS, "")


def _hidden_peers_allowed(request: Request, host: Host, choice: Choice) -> bool:
    environs = (host.environ, *(role.command.env for role in request.roles))
    return choice.hidden_peers_work or any(environ.get(ALLOW_HIDDEN_PEERS) == "1" for environ in environs)


def _require_transport(request: Request, host: Host, choice: Choice) -> None:
    needed = _NEEDS_DEVICE.get(choice.transport, host.device)
    if needed != host.device:
        raise UsageError(
            f"Transport {choice.transport} needs {needed} cards, and the device is {host.device}. Use shm or gloo."
        )
    across_masks = choice.layout != Layout.INDEX and request.trainer and request.servers
    if choice.transport == Transport.XCCL and across_masks and not _hidden_peers_allowed(request, host, choice):
        raise UsageError(
            f"Under layout {choice.layout}, ZE_AFFINITY_MASK hides each role's cards from the other, and an xccl "
            "collective between them can hang for ever; no probe has shown that it works here. Use --transport shm "
            f"or --layout index, or set {ALLOW_HIDDEN_PEERS}=1 to try it anyway."
        )


def _ports(request: Request) -> dict[str, int]:
    listeners = (*request.servers, *request.services)
    named = {role.name: port for role in listeners if (port := server.named_port(role))}
    for (first, port), (second, other) in itertools.combinations(named.items(), 2):
        if port == other:
            raise UsageError(f"{first} and {second} both have --port {port}. Give each its own, or leave it out.")
    for role in listeners:
        free = (port for port in itertools.count(server.default_port(role)) if port not in named.values())
        named.setdefault(role.name, next(free))
    return named


def _add_for_server(
    request: Request, host: Host, role: Role, port: int, address: str, additions: server.Additions
) -> HttpEndpoint | None:
    syncs, install = _syncs(request, role), host.vllm.get(role.name)
    endpoint = server.listen(role, port, additions)
    if request.server_url and endpoint and request.server_url.port != endpoint.port:
        raise UsageError(
            f"--server-url names port {request.server_url.port}, but the server's command gives {endpoint.port}. "
            "Drop --server-url, and give the command a --port."
        )
    endpoint = endpoint or request.server_url
    if syncs and request.trainer is None:
        additions.notes.append(f"start the trainer with {ADDRESS}={address}")
    if role.sglang:
        sglang_server.set_up(role, role.sglang, request, host, syncs, additions)
        return endpoint
    if request.lora and install is None and host.device == Device.XPU:
        additions.notes.append(f"if {role.name} runs Intel's vLLM 0.21, give it --enforce-eager; see docs/docker.md")
    if role.vllm is None:
        start = "" if endpoint or not request.trainer else ", and the trainer starts at once (see --server-url)"
        additions.notes.append(f"{role.name} is not a command that crosscard knows, so it gets no flags{start}")
        if request.lora:
            additions.notes.append(f"--lora adds nothing to {role.name}: give vLLM --enable-lora and --max-lora-rank")
        return endpoint

    environ = apply_changes(host.environ, role.command.env)
    server.open_development_routes(role.name, role.vllm, endpoint, environ, additions)
    server.choose_dtype(role.name, role.vllm, host.cards(role.cards), additions)
    if syncs:
        server.enable_sync(role.vllm, install, host.device, additions)
    if request.lora:
        server.enable_lora(role.name, role.vllm, request.trainer, host.device, additions)
    if install:
        server.meet_needs(role.name, role.vllm, install, syncs, environ, additions)
    if request.trainer:
        sampling.add_masks(request.trainer, role.vllm, install, host.device, environ, additions)
    if syncs or additions.env.get(layouts.WORKER_MASKS) or additions.env.get(layouts.OFFSET) not in (None, "0"):
        server.require_plugin(role.name, install, environ, additions)
    if request.trainer and role.vllm.flags.keys() & {"uds", "grpc"}:
        raise UsageError(f"A trainer needs {role.name} on an HTTP port. Drop --uds or --grpc from its command.")
    if host.inventory and role.vllm.workers < len(role.cards):
        additions.notes.append(f"{role.name} has {len(role.cards)} cards but uses {role.vllm.workers}; see vLLM's -tp")
    return endpoint


def _add_for_service(host: Host, role: Role, port: int, additions: server.Additions) -> HttpEndpoint | None:
    """It is set up as a server that runs alone, and knows of no trainer."""
    if role.vllm and server.asks_for_sync(role.vllm):
        raise UsageError(f"{role.name} is set up for a sync, and a service gets no weights. Give it as --server.")
    if ADDRESS in host.environ:
        additions.env[ADDRESS] = None
    if role.server:
        return _add_for_server(Request(None, (role,)), host, role, port, "", additions)
    if endpoint := server.listen(role, port, additions):
        return msgspec.structs.replace(endpoint, any_program=True)
    additions.notes.append(f"{role.name} has no --port, so it is not awaited, and the trainer gets no URL for it")
    return None


def _add_for_trainer(
    request: Request,
    environ: Mapping[str, str],
    transport: Transport,
    planned: Mapping[str, RolePlan],
    additions: server.Additions,
) -> None:
    additions.env["CROSSCARD_TRANSPORT"] = str(transport)
    urls = []
    for name, roles in {"CROSSCARD_SERVER_URL": request.servers, "CROSSCARD_SERVICE_URL": request.services}.items():
        if ours := [endpoint.url for role in roles if (endpoint := planned[role.name].endpoint)]:
            additions.env[name] = ",".join(ours)
            urls += ours
    if request.server_url:
        additions.env.setdefault("CROSSCARD_SERVER_URL", request.server_url.url)
    # TRL's client would send its requests for our own server to the site's proxy.
    if urls and any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environ):
        exempt = environ.get("no_proxy") or environ.get("NO_PROXY", "")
        if exempt != "*":
            hosts = [*filter(None, exempt.split(",")), *(HttpEndpoint.from_url(url).host for url in urls)]
            additions.env["no_proxy"] = ",".join(dict.fromkeys(hosts))
