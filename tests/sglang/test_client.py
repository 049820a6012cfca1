"""What `SGLangSync` says of servers that cannot take a sync. The answers are those of SGLang 1.0.1."""

import http.server
import json
import threading

import pytest

from crosscard import PeerLostError, ProtocolError, SGLangSync, UsageError
from crosscard.link.messages import PROTOCOL

NO_SESSION = "plugin_weight_update must run between begin_weight_update() and end_weight_update()"


def ours(error=None, **status):
    return {"success": True, "message": json.dumps({"status": {"protocol": PROTOCOL} | status, "error": error})}


@pytest.mark.parametrize(
    ("status", "body", "error", "message"),
    [
        (403, {"error": "This endpoint requires admin API key"}, UsageError, "has no admin key.*SGLANG_ADMIN_API_KEY"),
        (400, {"success": False, "message": NO_SESSION}, UsageError, "has not loaded crosscard's plugin"),
        (404, {"detail": "Not Found"}, UsageError, "SGLang 1.0.1 or later"),
        (200, ["another", "product"], ProtocolError, "did not answer as crosscard"),
        (200, ours(protocol=0), ProtocolError, "version 0 of crosscard's protocol"),
        (200, ours(starting=True), PeerLostError, "still warming up"),
        (200, ours(error=["UsageError", "it is quantised"]), UsageError, "it is quantised"),
    ],
)
def test_the_error_names_the_cause(status, body, error, message):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(error, match=message):
                SGLangSync(f"127.0.0.1:{server.server_port}").wait_for_servers(0)
        finally:
            server.shutdown()


def test_an_adapter_alone_is_refused_by_name():
    with pytest.raises(UsageError, match=r"lora is 'adapter'.*SGLang"):
        SGLangSync("127.0.0.1:1", lora="adapter")
