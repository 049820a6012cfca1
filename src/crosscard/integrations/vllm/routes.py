"""crosscard's middleware in vLLM's HTTP server."""

import asyncio
import hmac
import re
from typing import Any

import msgspec
from vllm import envs

from crosscard.integrations.vllm.front_end import VLLMFrontEnd
from crosscard.protocol import ROUTE, Inspect, Look
from crosscard.server import asgi
from crosscard.server.engine import NO_VERSION
from crosscard.server.gate import Gate

_OPEN = re.compile(r"/(health|ping|metrics.*|version|load|docs.*|redoc|openapi\.json|static/.*)")
"""What needs no key. They only read, and monitors call them."""
_READ_BY_TRL = {
    "model_config": (
        *("model", "dtype", "max_model_len", "max_logprobs", "logprobs_mode", "return_sampling_mask"),
        "sleep_preserve_parameter_names",
    ),
    "lora_config": ("max_lora_rank", "max_loras"),
    "parallel_config": ("data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size"),
    "weight_transfer_config": ("backend",),
}


class Routes:
    """`client` is the server's `AsyncLLM`, and `args` its command line."""

    def __init__(self, app: asgi.App, client: Any, args: Any) -> None:
        self._app, self._config = app, client.vllm_config
        place = getattr(args, "uds", None) or f"{args.host or 'any'}-{args.port}"
        self._front_end = VLLMFrontEnd(client, f"vllm-{re.sub(r'[^0-9A-Za-z.]', '-', place)[-48:]}.sock")
        self._gate = Gate(self._front_end)
        # vLLM itself asks for a key only under /v1 and a few other paths, and so not of its development routes.
        keys = args.api_key or [envs.VLLM_API_KEY]
        self._keys = [key.encode() for key in keys if key]
        self._first_look = asyncio.ensure_future(self._front_end.ask_agents(Inspect()))

    async def __call__(self, scope: asgi.Event, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = asgi.Request(scope, receive, send)
        if not self._first_look.done():  # from which an engine learns whether it has room for an adapter
            await asyncio.wait([self._first_look])
        if not self._may_pass(request):
            await request.reply(401, {"error": "Unauthorized"})
        elif (request.method, request.path) == ("POST", ROUTE):
            await self._answer(request)
        elif request.method == "GET" and not envs.VLLM_SERVER_DEV_MODE and (facts := await self._facts(request.path)):
            await request.reply(200, facts)
        else:
            await self._gate.serve(request, self._app)

    async def _answer(self, request: asgi.Request) -> None:
        try:
            call = msgspec.json.decode(await request.body())
        except msgspec.DecodeError as error:
            return await request.refuse(400, f"The call is not JSON: {error}.")
        await request.reply(200, await self._front_end.answer(call))

    def _may_pass(self, request: asgi.Request) -> bool:
        if not self._keys or request.method == "OPTIONS" or _OPEN.fullmatch(request.path):
            return True
        scheme, _, key = (request.header("Authorization") or "").partition(" ")
        return scheme.lower() == "bearer" and any(hmac.compare_digest(key.encode(), each) for each in self._keys)

    async def _facts(self, path: str) -> dict[str, Any] | None:
        """What TRL and users read from three development routes, in their shape."""
        if path == "/weight_info":
            version = (await self._front_end.ask_agents(Look())).status.version
            return {"weight_version": str(version.number) if version else NO_VERSION}
        parallel = self._config.parallel_config
        if path == "/get_world_size":
            return {"world_size": parallel.world_size * parallel.data_parallel_size}
        if path != "/server_info":
            return None
        parts = {name: getattr(self._config, name, None) for name in _READ_BY_TRL}
        shown = {
            name: part and {key: getattr(part, key) for key in _READ_BY_TRL[name] if hasattr(part, key)}
            for name, part in parts.items()
        }
        return {"vllm_config": msgspec.to_builtins(shown, enc_hook=str)}
