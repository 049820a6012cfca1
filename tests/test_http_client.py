"""The one HTTP client, against real sockets on loopback."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crosscard.http_client import request
from crosscard.placement.endpoint import HttpEndpoint


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        if self.path == "/slow":
            self.server.ended.wait(30)
        elif self.path != "/drop":
            self.send_response(307 if self.path == "/moved" else 200)
            self.send_header("Location", "/health")
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.ended = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_no_redirect_is_followed_and_no_proxy_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # through which the path would arrive as a whole URL
    monkeypatch.setenv("no_proxy", "")
    assert request("GET", f"{server.url}/moved", 30) == (307, b"ok")
    assert server.seen == ["/moved"]


@pytest.mark.parametrize(("path", "timeout", "error"), [("/drop", 30, ConnectionError), ("/slow", 0.5, TimeoutError)])
def test_a_failed_request_is_not_retried(server, path, timeout, error):
    with pytest.raises(error):
        request("GET", server.url + path, timeout)
    assert server.seen == [path]


def test_a_refused_connection_is_no_timeout():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as deaf:
        deaf.server_bind()
        with pytest.raises(ConnectionError, match="refused"):
            request("GET", f"http://127.0.0.1:{deaf.server_port}/health", 30)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_is_checked_except_for_a_health_check(server, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], server_side=True), ("", 0))
    endpoint = HttpEndpoint("127.0.0.1", server.server_port, tls=True)
    assert endpoint.healthy()
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        request("GET", f"{endpoint.url}/health", 30)
