"""Gives TRL's own requests the server's API key."""

import functools
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from crosscard.integrations.patching import ALL_TRL, Patch
from crosscard.integrations.trl import options
from crosscard.trainer import keys

REQUESTS = Patch(
    "trl-async-key",
    "trl",
    (
        "trl.generation.async_vllm_client",
        "trl.experimental.async_grpo.vllm_client",
        "trl.experimental.async_distillation.vllm_client",
    ),
    "An asynchronous trainer's client must send the server's API key.",
    ALL_TRL,
    "report",
    needs=("requests.get", "requests.post"),
)
ROLLOUTS = Patch(
    "trl-rollout-key",
    "trl",
    (
        "trl.trainer.async_grpo_trainer",
        "trl.experimental.async_grpo.async_rollout_worker",
        "trl.experimental.async_distillation.async_rollout_worker",
    ),
    "So must the process that generates its rollouts.",
    ALL_TRL,
    "report",
    needs=("_child_main", "aiohttp"),
)
_VARIABLE = "VLLM_API_KEY"
_signers: list[Callable[[str], None]] = []
"""Each has one of those modules sign what goes to a URL."""


def chosen() -> str | None:
    return keys.api_key(options.chosen["api_key"], _VARIABLE)


def authorise(session: Any, url: str) -> None:
    """Have a `requests.Session` send the key, and explain a refusal."""
    signing = _signing(url)
    session.auth = signing["auth"]  # a plain header would give way to the user's .netrc
    session.hooks["response"].append(signing["hooks"]["response"])


def authorise_async(url: str) -> None:
    """Do the same for the asynchronous trainers, which make their requests without such a session."""
    for sign in _signers:
        sign(url)


@REQUESTS.changes
def _sign_requests(module: Any) -> None:
    _signers.append(lambda url: setattr(module, "requests", _signed_requests(url)))


@ROLLOUTS.changes
def _sign_rollouts(module: Any) -> None:
    start = functools.partial(functools.partial, _child_main, module.__name__)
    _signers.append(lambda url: setattr(module, "_child_main", start(url, chosen())))


def _signing(url: str) -> dict[str, Any]:
    key = chosen()

    def sign(request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {key}"
        return request

    def explain(response: Any, **_: Any) -> None:
        if response.status_code == 401:
            raise keys.refused(url, key, _VARIABLE)

    return {"auth": sign if key else None, "hooks": {"response": explain}}


def _is_under(target: object, url: str) -> bool:
    """A teacher's server must not see the student's key."""
    return str(target).startswith(url.rstrip("/") + "/")


def _signed_requests(url: str) -> SimpleNamespace:
    """The `requests` module, with the key on what goes to `url`."""
    members = vars(import_module("requests"))

    def signed(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda target, **rest: call(target, **(_signing(url) if _is_under(target, url) else {}) | rest)

    return SimpleNamespace(**members | {name: signed(members[name]) for name in ("get", "post")})


def _child_main(module: str, url: str, key: str | None, *args: Any, **kwargs: Any) -> None:
    """The start of the process that TRL spawns to generate."""
    members = vars(import_module(module))
    if key:
        aiohttp = members["aiohttp"]

        async def sign(_session: object, _context: object, request: Any) -> None:
            if _is_under(request.url, str(import_module("yarl").URL(url))):
                request.headers["Authorization"] = f"Bearer {key}"

        signing = aiohttp.TraceConfig()
        signing.on_request_start.append(sign)
        session = functools.partial(aiohttp.ClientSession, trace_configs=[signing])
        members["aiohttp"] = SimpleNamespace(**vars(aiohttp) | {"ClientSession": session})
    members["_child_main"](*args, **kwargs)
