"""An SGLang server, as a trainer reaches it: through its route for plugins."""

from typing import Any

import msgspec

from crosscard.errors import UsageError
from crosscard.integrations.sglang import HANDLER
from crosscard.protocol import Call
from crosscard.trainer.http_api import ErrorReply, HttpApi
from crosscard.trainer.server import Server

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
_REFUSALS = {
    # The plugin answers every call with 200, so this is SGLang's own handler.
    400: "has not loaded crosscard's plugin. Install crosscard beside SGLang, name it in SGLANG_PLUGINS if that is "
    "set, and leave SGLANG_RUST_SERVER unset",
    403: f"has no admin key, and SGLang takes no weights without one. Set {KEY_VARIABLE} to the same secret for the "
    "server and the trainer",
    404: "has no /plugin_weight_update route. Check that it is SGLang 1.0.1 or later",
}


class SGLangServer(Server):
    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        super().__init__(url, timeout)
        self._api = HttpApi(url, timeout, api_key, KEY_VARIABLE)

    def _request(self, call: Call, timeout: float) -> Any:
        try:
            reply = self._api.request("POST", "/plugin_weight_update", {"handler": HANDLER, "payload": call}, timeout)
        except ErrorReply as error:
            if error.status in _REFUSALS:
                raise UsageError(f"The server at {self.url} {_REFUSALS[error.status]}.") from None
            raise
        try:
            return msgspec.json.decode(reply["message"])
        except (LookupError, TypeError, msgspec.DecodeError):
            return None
