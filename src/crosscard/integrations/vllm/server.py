"""A vLLM server, as a trainer reaches it."""

from typing import Any

from crosscard.errors import UsageError
from crosscard.protocol import ROUTE, Call
from crosscard.trainer.http_api import ErrorReply, HttpApi
from crosscard.trainer.server import Server

KEY_VARIABLE = "VLLM_API_KEY"
_EXTENSION = "crosscard.integrations.vllm.extension.WorkerExtension"


class VLLMServer(Server):
    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        super().__init__(url, timeout)
        self.api = HttpApi(url, timeout, api_key, KEY_VARIABLE)

    def _request(self, call: Call, timeout: float) -> Any:
        try:
            return self.api.request("POST", ROUTE, call, timeout)
        except ErrorReply as error:
            if error.status not in (404, 405):
                raise
        raise UsageError(
            f"The server at {self.url} does not use crosscard, as it has no {ROUTE} route. Install the same crosscard "
            """beside vLLM, and start it with --weight-transfer-config '{"backend": "crosscard"}', or, before vLLM """
            f"0.22, with --worker-extension-cls {_EXTENSION}. If VLLM_PLUGINS is set, it must name crosscard."
        )
