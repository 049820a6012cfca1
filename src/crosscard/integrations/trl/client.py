"""Replaces the weight sync of TRL's vLLM client, and holds each of its samples to the version that was last sent."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from packaging.version import Version

from crosscard.errors import DeadlineError, PeerLostError, UsageError
from crosscard.integrations.patching import ALL_TRL, Patch
from crosscard.integrations.trl import api_key, retries
from crosscard.integrations.trl.connection import Behind, ServerConnection, connection_of
from crosscard.integrations.trl.sockets import Sockets
from crosscard.protocol import MAX_TIMEOUT, MIN_VERSION, Look
from crosscard.text import printable
from crosscard.trainer.addresses import server_urls

CLIENT = Patch(
    "trl-client",
    "trl",
    ("trl.generation.vllm_client",),
    "Weights must travel through crosscard, and each reply be held to their version and read by the server's release.",
    ALL_TRL,
    "refuse",
)
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
_OLDEST_WITH_STAMPS = (0, 21)


@CLIENT.wraps("VLLMClient.__init__")
def _construct(construct: Callable[..., None], client: Any, *args: Any, **kwargs: Any) -> None:
    bound = inspect.signature(construct).bind(*args, **kwargs)
    if not bound.arguments.keys() & {"base_url", "host", "server_port"} and (urls := server_urls()):
        bound.arguments["base_url"] = urls[0]
    client._crosscard, client._crosscard_timeout = None, bound.arguments.get("connection_timeout", 0.0)
    construct(*bound.args, **bound.kwargs)
    client._crosscard_sockets = Sockets(client.session)


@CLIENT.wraps("VLLMClient.check_server")
def _check_server(wait_for_server: Callable[..., None], client: Any, *args: Any, **kwargs: Any) -> None:
    """The first call after the session is made."""
    api_key.authorise(client.session, client.base_url)
    wait_for_server(*args, **kwargs)


@CLIENT.wraps("VLLMClient.init_communicator")
def _init_communicator(_: object, client: Any, device: object = 0) -> None:
    from trl.generation import vllm_client

    client.close_communicator()
    client._crosscard = ServerConnection(client.base_url, client._crosscard_timeout, pause="wait", client=client)
    for adapter in client.session.adapters.values():  # TRL's blind retries would only put off a sync
        adapter.max_retries = type(adapter.max_retries)(0, read=False)
    # TRL tells the form of a server's replies by the vLLM installed beside the trainer, if there is one.
    served = Version(client._crosscard.release).release
    if served >= (0, 14):  # a build from a checkout without tags calls itself 0.1
        vllm_client._HAS_GENERATE_LOGPROBS = served >= (0, 32)


@CLIENT.wraps("VLLMClient.close_communicator")
def _close_communicator(_: object, client: Any) -> None:
    if client._crosscard is not None:
        client._crosscard.close()
        client._crosscard = None


@CLIENT.wraps("VLLMClient.update_named_params")
def _update_named_params(_: object, client: Any, metadata: Sequence[Any], named_params: Iterable[Any]) -> None:
    with retries.deferring(client):
        connection_of(client).update(named_params, metadata)


@CLIENT.wraps("VLLMClient.weight_update")
def _weight_update(_: object, client: Any) -> Any:
    return connection_of(client).block()


@CLIENT.wraps("VLLMClient.reset_prefix_cache")
def _reset_prefix_cache(_: object, client: Any) -> None:
    """Each sync has cleared it, within its pause."""


@CLIENT.wraps("VLLMClient.generate")
def _generate(generate: Callable[..., Any], client: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
    samples = retries.generating(client, lambda: generate(prompts, *args, **kwargs), prompts, kwargs.get("n", 1))
    if client._crosscard is not None:
        client._crosscard.sampled = client._crosscard.expected
    return samples


@CLIENT.wraps("VLLMClient._post")
def _post(post: Callable[..., Any], client: Any, url: str, **options: Any) -> Any:
    import requests

    connection = client._crosscard
    if connection is None or (version := connection.sync.version) is None or not url.endswith(_GENERATING):
        return post(url, **options)
    server = connection.sync.servers[0]
    body, headers = options["json"] | {"return_weight_versions": True}, {MIN_VERSION: str(version.number)}
    try:
        with client._crosscard_sockets.while_alive(lambda: server.ask(Look())):
            response = client.session.post(url, json=body, headers=headers, timeout=(connection.timeout, MAX_TIMEOUT))
    except requests.Timeout as error:
        raise DeadlineError(f"The server at {server.url} did not answer. See its log.") from error
    except requests.RequestException as error:
        raise PeerLostError(f"The server at {server.url} was lost. See its log.") from error
    if response.status_code != 200:
        told = printable(f"The server answered {response.status_code}: {response.text[:500]}")
        if response.status_code in (409, 503):
            raise Behind(told)
        raise PeerLostError(told) if response.status_code >= 500 else UsageError(told)
    reply = response.json()
    if Version(connection.release).release >= _OLDEST_WITH_STAMPS:
        _check_stamps(reply["choices"], str(version.number))
    return reply


def _check_stamps(choices: Iterable[Any], expected: str) -> None:
    for choice in choices:
        if choice.get("finish_reason") in ("abort", "error"):
            raise PeerLostError("The server cut a sample short. See its log.")
        found = {span["version"] for span in choice.get("weight_versions") or () if span["end"] > span["start"]}
        if choice.get("token_ids") and found != {expected}:
            made = " and ".join(sorted(found)) or "unknown"
            raise Behind(printable(f"A sample came from version {made:.80}, and the trainer last sent {expected}."))


@CLIENT.changes
def _complete_server_info(module: Any) -> None:
    """GRPO asks whether the server returns sampling masks, which a vLLM before 0.28 has no setting for."""
    if (read := getattr(module.VLLMClient, "get_server_info", None)) is not None:

        def get_server_info(client: Any) -> Any:
            (info := read(client))["model_config"].setdefault("return_sampling_mask", False)
            return info

        module.VLLMClient.get_server_info = get_server_info
