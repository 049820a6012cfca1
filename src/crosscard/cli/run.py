"""`crosscard run`."""

from __future__ import annotations

import io
import itertools
import os
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from difflib import get_close_matches
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from crosscard.cli.command import Command
from crosscard.cli.output import print_findings, print_unexplained
from crosscard.errors import UsageError
from crosscard.placement.names import Device, Layout, Transport
from crosscard.redaction import Secrets, hide
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.placement.host import Host
    from crosscard.placement.plan import Choice, Plan
    from crosscard.placement.request import Request


class RunCommand(Command):
    """Recognises a role's command that has lost its quotes, which would be an unknown option or an extra argument.

    Adds the options of a `--config` file.
    """

    def completed(self, ctx: Any, args: list[str]) -> list[str]:
        self._require_quotes(ctx, args)
        values, _, given = self.make_parser(ctx).parse_args(list(super().completed(ctx, args)))
        if not isinstance(path := values.get("config"), str):
            return args
        from crosscard.cli.config_file import arguments_in

        options = {each.opts[0].removeprefix("--"): each for each in self.params if each.name != "config"}
        saved = arguments_in(ctx, path, options)
        return [*(word for name, words in saved.items() if options[name] not in given for word in words), *args]

    def _require_quotes(self, ctx: Any, args: list[str]) -> None:
        ours = [name for parameter in self.get_params(ctx) for name in parameter.opts]
        words = [part for word in args for part in (word.split("=", 1) if word.partition("=")[0] in ours else [word])]
        for at, option in enumerate(words[:-1]):
            if option not in ("--server", "--service", "--trainer") or words[at + 1] in ours:
                continue
            command, loose = words[at + 1], list(itertools.takewhile(lambda word: word not in ours, words[at + 2 :]))
            if loose and not (loose[0].startswith("-") and get_close_matches(loose[0], ours, cutoff=0.8)):
                whole = shlex.quote(f"{command} {shlex.join(loose)}")
                raise UsageError(f"{option} takes its whole command as one argument. Quote it: {option} {whole}")


def run(
    server: Annotated[
        list[str] | None, typer.Option(metavar="COMMAND", help="Such as 'vllm serve MODEL'. Repeat it for replicas.")
    ] = None,
    server_cards: Annotated[
        list[str] | None, typer.Option(metavar="CARDS", help="Indices, such as 1 or 2,3. Default: the lowest free.")
    ] = None,
    trainer: Annotated[str | None, typer.Option(metavar="COMMAND", help="Such as 'python train.py'.")] = None,
    trainer_cards: Annotated[str | None, typer.Option(metavar="CARDS", help="Default: the lowest free card.")] = None,
    service: Annotated[
        list[str] | None, typer.Option(metavar="COMMAND", help="A judge or an environment, which gets no weights.")
    ] = None,
    service_cards: Annotated[
        list[str] | None, typer.Option(metavar="CARDS", help="Or none. Default: the lowest free for vLLM, else none.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE.yaml", help="These options, as keys. A flag overrides its key.")
    ] = None,
    device: Annotated[Device, typer.Option(help="The kind of card.")] = Device.AUTO,
    layout: Annotated[Layout, typer.Option(help="How roles are put on their cards.")] = Layout.AUTO,
    transport: Annotated[
        Transport, typer.Option(envvar="CROSSCARD_TRANSPORT", help="How weights travel.")
    ] = Transport.AUTO,
    sync: Annotated[bool, typer.Option("--sync", help="Enable weight sync on a server that runs alone.")] = False,
    server_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The server's URL, when no command shows it.")
    ] = None,
    no_probe: Annotated[bool, typer.Option("--no-probe", help="Start without testing the cards first.")] = False,
    allow_debug_keys: Annotated[
        bool, typer.Option("--allow-debug-keys", help="Let a remedy use Intel's driver debug keys.")
    ] = False,
    startup_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For the server to become healthy.")
    ] = 1800,
    stop_timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="For a role to end once asked. Default: 10, or 300 to save."),
    ] = None,
    freeze_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For a role to stay stopped, before the run fails.")
    ] = 60,
    restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often to start a server again that dies under the trainer.")
    ] = 3,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan. Probe and start nothing.")] = False,
    json: Annotated[bool, typer.Option("--json", help="With --dry-run, print the plan as JSON.")] = False,
    share_cards: Annotated[
        bool, typer.Option("--share-cards", help="Let roles share a card, and give a server a part of its memory.")
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Keep the server's output out of sight, in the --log file.")
    ] = False,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Append every line here. With --quiet, a new file by default.")
    ] = None,
    lora: Annotated[bool, typer.Option("--lora", help="Set a vLLM server up to take a LoRA adapter alone.")] = False,
) -> None:
    """Run a trainer and a vLLM or SGLang server on different cards."""
    from crosscard.placement.console import Console, View
    from crosscard.placement.host import inspect_host
    from crosscard.placement.keys import secrets_of
    from crosscard.placement.launch import launch
    from crosscard.placement.plan import default_choice, plan
    from crosscard.placement.request import read_request
    from crosscard.placement.sharing import fit_cards
    from crosscard.placement.supervisor import Deadlines

    if json and not dry_run:
        raise UsageError("--json prints a plan, so it needs --dry-run.")
    request = read_request(
        trainer,
        trainer_cards,
        server or (),
        server_cards or (),
        services=service or (),
        service_cards=service_cards or (),
        layout=layout,
        transport=transport,
        sync=sync,
        server_url=server_url,
        share_cards=share_cards,
        lora=lora,
    )
    host = inspect_host(request, device, dict(os.environ), dry_run)
    request = fit_cards(request, host)
    secrets = secrets_of([*(server or ()), *(service or ()), trainer or ""], os.environ, [host.new_key])
    _say(*host.notes)
    probing = host.inventory is not None and not (dry_run or no_probe)
    choice = _choose(request, host, allow_debug_keys) if probing else default_choice(request)
    planned = plan(request, host, choice)
    reason = choice.reason if probing else f"{choice.reason}, not probed"
    _say(f"{host.device}, layout {planned.layout}, transport {planned.transport}: {reason}", *planned.notes)
    if host.inventory and not dry_run:
        _say(*(f"{name} runs on {host.describe(role.cards)}" for name, role in planned.roles.items()))
    if dry_run:
        shown = _without(secrets, planned)
        print(_as_json(shown) if json else _as_text(shown, host))
        return

    stop, save = (10.0, 300.0) if stop_timeout is None else (stop_timeout, stop_timeout)
    deadlines = Deadlines(startup_timeout, stop, freeze_timeout, save)
    if quiet and log is None:
        log = time.strftime(f"crosscard-%Y%m%d-%H%M%S-{os.getpid()}.log")
    with nullcontext() if log is None else _open_log(log) as file:
        view = View(quiet, file, secrets, _explanation)
        outcome = launch(planned, host.environ, deadlines, view, restarts)
        Console(view).explain(outcome.last_output, 10)
    raise typer.Exit(outcome.status)


def _explanation(lines: Sequence[str]) -> str:
    from crosscard.explain import explain_logs

    explanation = explain_logs({"": lines})
    with io.TextIOWrapper(io.BytesIO(), "utf-8") as text, redirect_stderr(text):
        print_findings(explanation.findings, stderr=True, colour=False)
        if explanation.unexplained:
            print_unexplained(explanation.unexplained, text)
        text.seek(0)
        return text.read()


def _open_log(path: str) -> IO[bytes]:
    try:
        file = open(os.path.expanduser(path), "ab", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"Cannot write the log to {path}: {error.strerror}. Name another file with --log.") from None
    _say(f"the full log is in {os.path.abspath(file.name)}")
    return file


def _choose(request: Request, host: Host, allow_debug_keys: bool) -> Choice:
    from crosscard.doctor.choose import Refusal, choose

    try:
        return choose(request, host, allow_debug_keys, progress=_say)
    except Refusal as refusal:
        print_findings(refusal.findings, stderr=True)
        _say(str(refusal))
        raise typer.Exit(1) from None


def _say(*lines: str) -> None:
    for line in lines:
        print(f"crosscard: {printable(hide(line))}", file=sys.stderr)


def _without(secrets: Secrets, plan: Plan) -> Plan:
    from msgspec.structs import replace

    roles = {
        name: replace(
            role,
            command=tuple(map(secrets.hide, role.command)),
            env={variable: value and secrets.hide(value) for variable, value in role.env.items()},
        )
        for name, role in plan.roles.items()
    }
    return replace(plan, roles=roles)


def _as_json(plan: Plan) -> str:
    import json

    roles = {name: {"cards": role.cards, "command": role.command, "env": role.env} for name, role in plan.roles.items()}
    return json.dumps({"layout": plan.layout, "transport": plan.transport, "roles": roles}, indent=2)


def _as_text(plan: Plan, host: Host) -> str:
    """Each role as a command that a shell would run alike."""
    blocks = []
    for name, role in plan.roles.items():
        removed = [f"-u {variable}" for variable, value in role.env.items() if value is None]
        lines = [f"{variable}={shlex.quote(value)}" for variable, value in role.env.items() if value is not None]
        lines = [*([f"env {' '.join(removed)}"] if removed else []), *lines, shlex.join(role.command)]
        heading = " ".join(f"# {name}, on {host.describe(role.cards)}".splitlines())
        blocks.append(f"{heading}\n" + " \\\n  ".join(lines))
    return printable("\n\n".join(blocks))
