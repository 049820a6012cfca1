"""Picks a layout and a transport for `crosscard run`, by probing only what they depend on."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import psutil

from crosscard.cards import Inventory, apply_changes
from crosscard.doctor import remedies
from crosscard.doctor.diagnosis import diagnose, merge
from crosscard.doctor.prober import COLLECTIVE, Prober, Site, read_software
from crosscard.doctor.results import LEVEL_ZERO, TORCH, VLLM, Name, Probe
from crosscard.errors import CrosscardError, UsageError
from crosscard.explain.findings import Finding, finding
from crosscard.placement.host import Host
from crosscard.placement.layouts import layout_of
from crosscard.placement.names import Layout, Transport
from crosscard.placement.plan import ALLOW_HIDDEN_PEERS, Choice, default_choice, plan
from crosscard.placement.request import TRAINER, Request, Role
from crosscard.placement.vllm_command import is_python
from crosscard.placement.vllm_install import find_interpreter


class Refusal(CrosscardError):
    """No layout passed its probes."""

    def __init__(self, reason: str, findings: Sequence[Finding]) -> None:
        super().__init__(f"Nothing was started, as {reason}. --no-probe starts without testing.")
        self.findings = tuple(findings)


class _Unfit(Exception):
    """Why one layout will not do."""


class _ZeroFree(_Unfit):
    """vLLM reads no free memory under this layout."""


def choose(
    request: Request, host: Host, allow_debug_keys: bool = False, progress: Callable[[str], None] = lambda _: None
) -> Choice:
    """Raises Refusal when nothing passes, and UsageError when no layout can express the request."""
    inventory = host.inventory
    if inventory is None:
        return default_choice(request)
    if inventory.problems and any(role.cards[-1] >= len(inventory.visible) for role in request.on_cards):
        findings = merge(finding(problem.id, problem.text) for problem in inventory.problems)
        raise Refusal(f"only {len(inventory.visible)} {inventory.device} card(s) can be used", findings)

    layouts = list(_expressible(request, host))
    trial = _Trial(request, inventory, allow_debug_keys, progress, {name for name in host.vllm if host.vllm[name]})
    reasons: dict[Layout, str] = {}
    # A layout that works as it is comes before one that needs the runtime's behaviour changed.
    for remedied in (False, True):
        for layout in layouts:
            try:
                return trial.attempt(layout, remedied, [why for other, why in reasons.items() if other != layout])
            except _Unfit as unfit:
                reasons[layout] = f"under {layout}, {unfit}"
                # Showing every card has faults of its own, so it is tried only where a mask may be the trouble.
                if isinstance(unfit, _ZeroFree) and request.layout == Layout.AUTO and Layout.INDEX not in layouts:
                    with contextlib.suppress(UsageError):
                        plan(request, host, Choice(Layout.INDEX, request.transport, ""))
                        layouts.append(Layout.INDEX)
    raise Refusal(f"no layout passed: {'; '.join(reasons.values())}", trial.findings())


def _expressible(request: Request, host: Host) -> Iterator[Layout]:
    layouts = [default_choice(request).layout]
    if request.layout == Layout.AUTO:
        layouts.append(Layout.MASK)
        if any(role.vllm and len(role.cards) > 1 for role in request.roles):
            layouts.append(Layout.WORKER_MASK)
    errors = []
    for layout in dict.fromkeys(layouts):
        try:
            plan(request, host, Choice(layout, request.transport, "", hidden_peers_work=True))
        except UsageError as error:
            errors.append(error)
        else:
            yield layout
    if len(errors) == len(set(layouts)):
        raise errors[0]


class _Trial:
    def __init__(
        self,
        request: Request,
        inventory: Inventory,
        allow_debug_keys: bool,
        progress: Callable[[str], None],
        has_vllm: Collection[str],
    ) -> None:
        self._has_vllm = has_vllm
        self._request = request
        self._inventory = inventory
        self._allow_debug_keys = allow_debug_keys
        self._prober = Prober(inventory, inventory.env, progress)
        self._pythons = {role.name: _python_with_torch(role, inventory) for role in request.on_cards}
        self._said: list[str] = []

    def findings(self) -> list[Finding]:
        return merge(diagnose(self._prober.probes))

    def attempt(self, layout: Layout, remedied: bool, rejected: Sequence[str]) -> Choice:
        """`rejected` says why the layouts before this one were passed over."""
        self._said = []
        sites = {role.name: self._fit(role, self._sites(role, layout), remedied) for role in self._request.on_cards}
        for role in self._request.on_cards:
            workers = sites[role.name][: role.server.workers if role.server else None]
            self._read_memory(role, workers)
            if len(workers) > 1:
                self._broadcast(COLLECTIVE[self._inventory.device], workers, f"within {role.name}")
        transport = self._request.transport
        if syncs := bool(self._request.trainer and self._request.servers):
            receivers = [site for role in self._request.servers for site in sites[role.name]]
            transport = self._transport(sites[TRAINER][0], receivers)

        if all(self._pythons.values()):
            summary = "passed the probes through torch"
        elif self._inventory.device == "xpu":
            summary = "passed the probes through Level Zero, as no torch for XPU was found"
        else:
            summary = "not probed, as no torch for CUDA was found"
        env = {name: remedies.variables(own[0].setting) for name, own in sites.items() if own[0].setting}
        hidden_peers_work = syncs and transport == Transport.XCCL and layout != Layout.INDEX
        return Choice(layout, transport, "; ".join([summary, *self._said, *rejected]), env, hidden_peers_work)

    def _sites(self, role: Role, layout: Layout) -> list[Site]:
        python, layout = self._pythons[role.name] or sys.executable, layout_of(role, layout)
        if layout == Layout.WORKER_MASK and role.name != TRAINER:
            return [Site(card, (card,), python, role.command.env) for card in role.cards]
        shown = None if layout == Layout.INDEX else role.cards
        return [Site(card, shown, python, role.command.env) for card in role.cards]

    def _fit(self, role: Role, sites: list[Site], remedied: bool) -> list[Site]:
        """`sites` once memory works in them, with the remedies that this took."""
        on_intel = self._inventory.device == "xpu"
        if not self._pythons[role.name] and not on_intel:
            return sites
        layer = TORCH if self._pythons[role.name] else LEVEL_ZERO
        if failure := _failure(self._prober.each("allocate", layer, sites)):
            alone = [replace(site, shown=(site.card,)) for site in sites]
            if hopeless := _failure(self._prober.each("allocate", layer, alone)):
                raise Refusal(f"{role.name} cannot use {hopeless.cards[0]}, even alone", self.findings())
            if not (remedied and on_intel and failure.status != "hang"):
                raise _Unfit(f"{role.name} cannot allocate with several cards visible")
            sites = self._cure("allocate", layer, sites, role.name, "cannot allocate with several cards visible")

        several = len(sites[0].shown or self._inventory.together) > 1
        if on_intel and several and self._prober.each("host-ram", layer, sites[:1])[0].status == "fail":
            fault = "would fill host RAM in step with card memory"
            mirrored = sum(self._inventory.visible[site.card].memory_bytes or sys.maxsize for site in sites)
            if not remedied:
                raise _Unfit(f"{role.name} {fault}")
            if not self._allow_debug_keys and mirrored < psutil.virtual_memory().available // 2:
                self._said.append(f"{role.name} {fault}, but the host has room for that")
            else:
                sites = self._cure("host-ram", layer, sites, role.name, fault)
        return sites

    def _cure(self, name: Name, layer: str, sites: list[Site], role: str, fault: str) -> list[Site]:
        for setting in remedies.PROMISING[name]:
            if layer == LEVEL_ZERO and not remedies.reaches_driver(setting):
                continue
            words = " ".join(dict.fromkeys(f"{sites[0].setting} {setting}".split()))
            cured = [replace(site, setting=words) for site in sites]
            if _failure(self._prober.each(name, layer, cured if name == "allocate" else cured[:1])):
                continue
            if remedies.is_debug_key(setting) and not self._allow_debug_keys:
                raise _Unfit(f"{role} {fault}, and only Intel's debug keys help (--allow-debug-keys consents to them)")
            self._said.append(f"{role} gets {setting}, without which it {fault}")
            return cured
        raise _Unfit(f"{role} {fault}, and no remedy helps")

    def _read_memory(self, role: Role, workers: Sequence[Site]) -> None:
        """Only the server's own vLLM can tell, and only a reading of 0 counts against a layout."""
        if self._inventory.device != "xpu" or role.name not in self._has_vllm:
            return
        if self._pythons[role.name] not in _own_pythons(role, self._inventory):
            return
        if any(probe.read_zero for probe in self._prober.each("free-memory", VLLM, workers)):
            raise _ZeroFree(f"the vLLM of {role.name} reads no free memory, and would not start")

    def _transport(self, sender: Site, receivers: Sequence[Site]) -> Transport:
        transport = self._request.transport
        if transport in (Transport.AUTO, Transport.SHM):
            if not all(self._pythons.values()):
                return transport
            sync = self._prober.group("sync", "shm", [sender, receivers[0]])
            if sync.stayed_dense:
                self._said.append("every sync will be dense, as the delta kernels do not work (see `crosscard doctor`)")
            if not sync.failed:
                return transport
            if transport == Transport.SHM:
                raise _Unfit("a sync through shared memory failed")
            self._said.append("a sync through shared memory failed (see `crosscard doctor`)")
            transport = Transport.TLS
        if transport == Transport.TLS:
            if all(self._pythons.values()) and self._prober.group("sync", "tls", [sender, receivers[0]]).failed:
                raise _Unfit("a sync over tls failed")
            return transport
        self._broadcast(str(transport), [sender, *receivers], "from the trainer")
        return transport

    def _broadcast(self, backend: str, sites: Sequence[Site], where: str) -> None:
        can_probe = all(site.python in self._pythons.values() for site in sites)
        status = self._prober.group("broadcast", backend, sites).status if can_probe else "skip"
        if status not in ("pass", "skip"):
            raise _Unfit(f"the {backend} broadcast {where} {'hung' if status == 'hang' else 'failed'}")
        # oneCCL's own check: every card in a communicator must be visible to every member.
        cards = {site.card for site in sites}
        hidden = backend == "xccl" and any(site.shown and not cards <= set(site.shown) for site in sites)
        consent = self._inventory.env.get(ALLOW_HIDDEN_PEERS, sites[0].changes.get(ALLOW_HIDDEN_PEERS)) == "1"
        if hidden and status == "skip" and not consent:
            raise _Unfit(
                f"an xccl collective {where} would cross masks, which can hang, and no torch for XPU was found to "
                f"test it with ({ALLOW_HIDDEN_PEERS}=1 accepts the risk)"
            )


def _failure(probes: Sequence[Probe]) -> Probe | None:
    return next((probe for probe in probes if probe.failed), None)


def _own_pythons(role: Role, inventory: Inventory) -> list[str]:
    env = apply_changes(inventory.env, role.command.env)
    words = find_interpreter(role.command.argv[role.server.program if role.server else 0], env) or []
    return list(filter(is_python, words))  # A script's first line may go through `env`, or add options.


def _python_with_torch(role: Role, inventory: Inventory) -> str | None:
    """The role's own interpreter, or else ours, if its torch can use the cards."""
    env = apply_changes(inventory.env, role.command.env)
    for python in dict.fromkeys([*_own_pythons(role, inventory), sys.executable]):
        with contextlib.suppress(UsageError):
            if read_software(python, env).torch_device == inventory.device:
                return python
    return None
