"""Recognises a command that starts vLLM, and reads its flags as vLLM will."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from crosscard.errors import UsageError

_CONFIG_LIMIT = 1 << 20
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")
_SUBCOMMANDS = {
    "vllm": "serve",
    "vllm.entrypoints.cli.main": "serve",
    "trl": "vllm-serve",
    "trl.cli.main": "vllm-serve",
}
_PYTHON = re.compile(r"python[0-9.]*t?")
_SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dpn": "data-parallel-rank",
    "-dpb": "data-parallel-backend",
    "-n": "nnodes",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-q": "quantization",
    "-O": "optimization-level",
    "--device-memory-utilization": "gpu-memory-utilization",
}
# argparse takes any unambiguous prefix, and `--tensor-parallel 2` is common.
_ABBREVIATED = re.compile(
    r"(tensor-p|pipeline-p|logprobs-m|max-logp|max-lora-r|weight-t|worker-e|distributed-e|device-i"
    r"|quant|enforce-e|gpu-m).*"
)
_FULL_NAMES = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "logprobs-mode",
    "max-logprobs",
    "max-lora-rank",
    "weight-transfer-config",
    "worker-extension-cls",
    "distributed-executor-backend",
    "device-ids",
    "quantization",
    "enforce-eager",
    "gpu-memory-utilization",
)


class ServerCommand(msgspec.Struct, frozen=True):
    """`program` is the position in argv of the server's script or `python`. `flags` has long names, with no dashes."""

    program: int
    flags: dict[str, str]
    models: tuple[str, ...] = ()
    """The model that it serves. Where only the server could tell a flag's value from that, each word that may be it."""

    def number(self, flag: str, default: int, least: int = 1) -> int:
        text = self.flags.get(flag, str(default))
        if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
            raise UsageError(f"The server's --{flag} is {text!r}. Give a whole number, {least} or more.")
        return int(text)

    @property
    def workers(self) -> int:
        """How many workers, and so cards, this command takes on this host."""
        raise NotImplementedError


class VllmCommand(ServerCommand, frozen=True):
    """A command that starts vLLM."""

    @property
    def workers(self) -> int:
        sizes = ("tensor-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size")
        replica = math.prod(self.number(size, 1) for size in sizes)
        replicas = 1 if "data-parallel-rank" in self.flags else self.number("data-parallel-size", 1)
        if "data-parallel-size-local" in self.flags:
            return replica * self.number("data-parallel-size-local", 1, least=0)
        return max(1, replica * replicas // self.number("nnodes", 1))

    @property
    def uses_ray(self) -> bool:
        return "ray" in (self.flags.get("distributed-executor-backend"), self.flags.get("data-parallel-backend"))

    @property
    def compiling(self) -> tuple[bool, str] | None:
        """Whether the command asks for a compiled model, and by which flag. None if it leaves that to vLLM."""
        eager = next((flag for flag in reversed(self.flags) if flag.removeprefix("no-") == "enforce-eager"), None)
        if eager == "enforce-eager" and self.flags[eager].lower() != "false":  # TRL's own script takes a value
            return False, "--enforce-eager"
        mode = self.flags.get("compilation-config.mode")
        with suppress(msgspec.MsgspecError):  # which vLLM will report
            mode = mode or msgspec.json.decode(self.flags.get("compilation-config", "{}"), type=dict).get("mode")
        if mode is not None:
            return str(mode).lower() not in ("0", "none"), f"mode {mode} in --compilation-config"
        if (level := self.flags.get("optimization-level")) is not None:
            return level != "0", f"-O{level}"
        return (True, f"--{eager} {self.flags[eager]}".strip()) if eager else None

    @property
    def transfer_backend(self) -> str | None:
        """The weight-transfer backend that the user named, if any."""
        if "weight-transfer-config.backend" in self.flags:
            return self.flags["weight-transfer-config.backend"]
        if (text := self.flags.get("weight-transfer-config")) is None:
            return None
        try:
            return str(msgspec.json.decode(text, type=dict).get("backend", "nccl"))
        except msgspec.MsgspecError:
            raise UsageError(
                f"The server's --weight-transfer-config is {text!r}, which is not a JSON object; a shell may have "
                "taken its quotes. Leave the flag out, as crosscard adds it."
            ) from None


def read_vllm_command(argv: Sequence[str]) -> VllmCommand | None:
    """What `argv` asks of vLLM, or None when it starts something else. Reads the file that `--config` names."""
    found = find_entry(argv, _SUBCOMMANDS, _SERVER_MODULES)
    if found is None:
        return None
    program, first_flag = found
    flags = read_flags(argv[first_flag:])
    if "config" in flags:
        if "--config" not in argv:
            raise UsageError(f"vLLM would ignore --config={flags['config']}. Write it with a space, not '='.")
        flags = read_config(flags["config"]) | flags
    return VllmCommand(program, flags, models_in(argv[first_flag:], flags))


def models_in(words: Sequence[str], flags: Mapping[str, str]) -> tuple[str, ...]:
    if words and not words[0].startswith("-"):
        return (words[0],)
    if named := flags.get("model") or flags.get("model-path"):
        return (named,)
    return tuple(word for word in words if not re.fullmatch(r"-.*|[0-9.]+", word))


def is_python(program: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(program)) is not None


def find_entry(argv: Sequence[str], subcommands: Mapping[str, str], modules: Collection[str]) -> tuple[int, int] | None:
    """The positions of the program and its first argument, if `argv` runs one of these."""
    for position, word in enumerate(argv):
        name = os.path.basename(word).removeprefix("-m")
        has_subcommand = name in subcommands and subcommands[name] in argv[position + 1 : position + 2]
        if has_subcommand or name in modules:
            pythons = [earlier for earlier in range(position) if is_python(argv[earlier])]
            by_python = pythons and ("." in name or pythons[-1] == position - 1 or argv[position - 1] == "-m")
            return pythons[-1] if by_python else position, position + 1 + has_subcommand
    return None


def read_flags(words: Sequence[str]) -> dict[str, str]:
    """Each flag's last value, which is empty for a switch."""
    return dict(_flags(words))


def _flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = re.sub(r"^-O(?=[0-9])", "-O=", word).partition("=")
        if flag.partition(".")[0] in _SHORT or flag.startswith("--"):
            yield _long_name(flag), value if equals else "" if re.match(r"--|-[a-zA-Z]", following) else following


def _long_name(flag: str) -> str:
    option, dot, field = flag.partition(".")
    name = (_SHORT.get(option.replace("_", "-"), option.removeprefix("--")) + dot + field).replace("_", "-")
    if _ABBREVIATED.fullmatch(name):
        return next((full for full in _FULL_NAMES if full.startswith(name)), name)
    return name


def read_config(path: str) -> dict[str, str]:
    return {
        _long_name(f"--{key}"): json.dumps(value, default=str) if isinstance(value, dict) else str(value)
        for key, value in load_config(path).items()
        if value is not False and value != []
    }


def load_config(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_CONFIG_LIMIT + 1)
        if len(data) > _CONFIG_LIMIT:
            raise UsageError(f"The server's --config {path} is over {_CONFIG_LIMIT >> 20} MiB. Is it the right file?")
        return msgspec.yaml.decode(data, type=dict[str, Any])
    except (OSError, msgspec.ValidationError) as error:
        raise UsageError(f"Cannot read the server's --config {path}: {error}") from None
    except msgspec.DecodeError as error:  # whose text quotes the file, and so perhaps a key
        places = re.findall(r"line [0-9]+, column [0-9]+", str(error))
        where = f" at {' or '.join(dict.fromkeys(places))}" if places else ""
        raise UsageError(f"Cannot read the server's --config {path}: it is not valid YAML{where}.") from None
