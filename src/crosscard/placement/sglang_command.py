"""Recognises a command that starts SGLang, reads its flags as SGLang will, and finds out which SGLang it is."""

import math
from collections.abc import Mapping, Sequence

import msgspec

from crosscard.errors import UsageError
from crosscard.placement.vllm_command import ServerCommand, find_entry, models_in, read_config, read_flags
from crosscard.placement.vllm_install import ask_interpreter

_SUBCOMMANDS = {"sglang": "serve", "sglang.cli.main": "serve"}
_SERVER_MODULES = ("sglang.launch_server",)
# Each spelling that we read: its shortest prefix that argparse takes, and SGLang's own name for it.
_SPELLINGS = {
    "tp-size": ("tp", "tp-size"),
    "pp-size": ("pp-s", "pp-size"),
    "dp-size": ("dp", "dp-size"),
    "tensor-parallel-size": ("tensor-p", "tp-size"),
    "pipeline-parallel-size": ("pipeline-p", "pp-size"),
    "data-parallel-size": ("data-p", "dp-size"),
    "base-gpu-id": ("base-g", "base-gpu-id"),
    "gpu-id-step": ("gpu-id", "gpu-id-step"),
    "mem-fraction-static": ("mem-f", "mem-fraction-static"),
}
# Imports nothing of SGLang's, which takes seconds and touches the cards.
_QUERY = r"""
import importlib.metadata as metadata, importlib.util, json, pathlib
folder = pathlib.Path(importlib.util.find_spec("sglang").submodule_search_locations[0])
entries = [entry for dist in metadata.distributions() for entry in dist.entry_points]
print(json.dumps({
    "version": metadata.version("sglang"),
    "has_route": b"/plugin_weight_update" in (folder / "srt/entrypoints/http_server.py").read_bytes(),
    "has_plugin": any((entry.group, entry.name) == ("sglang.srt.plugins", "crosscard") for entry in entries),
}))
"""


class SglangCommand(ServerCommand, frozen=True):
    """A command that starts SGLang."""

    @property
    def workers(self) -> int:
        ranks = math.prod(self.number(size, 1) for size in ("tp-size", "pp-size", "dp-size"))
        return max(1, ranks // self.number("nnodes", 1))


class SglangInstall(msgspec.Struct, frozen=True):
    """`has_route`: it has /plugin_weight_update, through which a sync goes."""

    version: str
    has_route: bool
    has_plugin: bool


def read_sglang_command(argv: Sequence[str]) -> SglangCommand | None:
    """What `argv` asks of SGLang, or None when it starts something else. Reads the file that `--config` names."""
    found = find_entry(argv, _SUBCOMMANDS, _SERVER_MODULES)
    if found is None:
        return None
    program, first_flag = found
    flags = _by_own_name(read_flags(argv[first_flag:]))
    if "config" in flags:
        if "--config" not in argv:
            raise UsageError(f"SGLang would ignore --config={flags['config']}. Write it with a space, not '='.")
        flags = _by_own_name(read_config(flags["config"])) | flags
    return SglangCommand(program, flags, models_in(argv[first_flag:], flags))


def _by_own_name(flags: Mapping[str, str]) -> dict[str, str]:
    def own_name(flag: str) -> str:
        known = (name for full, (least, name) in _SPELLINGS.items() if flag.startswith(least) and full.startswith(flag))
        return next(known, flag)

    return {own_name(flag): value for flag, value in flags.items()}


def find_sglang(
    argv: Sequence[str], program: int, environ: Mapping[str, str], use_runner: bool
) -> SglangInstall | None:
    """Ask the interpreter behind `argv[program]`, or return None when it cannot be found or has no SGLang."""
    return ask_interpreter(argv, program, environ, use_runner, _QUERY, SglangInstall)
