"""Starts and talks to a real SGLang server on the CPU."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from tests.ports import free_port
from tests.vllm import serving

FLAGS = ("--dtype", "bfloat16", "--context-length", "256", "--max-total-tokens", "2048")
FLAGS += ("--max-running-requests", "8", "--sleep-on-idle")
ADMIN_KEY, KEY = "an-admin-key-for-tests", "a-key-for-tests"

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(folder, **changes):
    return serving.environment(SGLANG_HOST_IP="127.0.0.1", SGLANG_CACHE_DIR=str(folder / "cache"), **changes)


class Routes:
    """SGLang's own routes."""

    def __init__(self, url, admin_key=ADMIN_KEY, key=KEY):
        self.url, self._admin_key, self._key = url, admin_key, key

    def admin(self, path, body=None):
        return self._open(path, body or {}, self._admin_key)

    def user(self, path, body=None):
        return self._open(path, body, self._key)

    @property
    def paused(self):
        try:
            self.user("/ready")
        except urllib.error.HTTPError as error:
            assert error.code == 503
            return True
        return False

    @property
    def version(self):
        return self.user("/model_info")["weight_version"]

    @property
    def checksums(self):
        """Of each rank's tensors, by SGLang's own checker."""
        return [rank["checksums"] for rank in self.admin("/weights_checker", {"action": "checksum"})["ranks"]]

    def complete(self, body, headers=None):
        headers = (headers or {}) | {"Authorization": f"Bearer {self._key}"}
        return serving.events(f"{self.url}/v1/completions", {"model": "default"} | body, headers)

    def spoil(self):
        self.admin("/weights_checker", {"action": "reset_tensors"})

    def facts(self, tokens, length):
        sampling = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        return self.user("/generate", body)["meta_info"]

    def generate(self, tokens, length):
        return tuple(score for score, *_ in self.facts(tokens, length)["output_token_logprobs"])

    @property
    def running(self):
        return sum(load["num_running_reqs"] for load in self.user("/v1/loads")["loads"])

    def ask_to_resume(self):
        with contextlib.suppress(urllib.error.HTTPError):
            self.admin("/continue_generation", {"torch_empty_cache": False})

    def clear_cache(self):
        self.admin("/flush_cache?timeout=30")

    def _open(self, path, body, key):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        with _opener.open(request, timeout=120) as response:
            return json.load(response) if "json" in response.headers.get("Content-Type", "") else None


class Served(Routes):
    def __init__(self, model, folder, *flags, **variables):
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}")
        self.model, self._log = model, Path(folder, f"server-{port}.log")
        self._command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *FLAGS, *flags]
        self._command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
        self._command += ["--admin-api-key", ADMIN_KEY, "--api-key", KEY]
        self._environment = environment(folder, SGLANG_USE_CPU_ENGINE="1", **variables)

    def __enter__(self):
        with self._log.open("a") as log:
            self._process = psutil.Popen(self._command, env=self._environment, stdout=log, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + 600
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if not self.paused:
                    self.family = self._process.children(recursive=True)
                    return self
            time.sleep(0.5)
        self.__exit__()
        raise RuntimeError(f"SGLang did not start:\n{self.log[-6000:]}")

    def __exit__(self, *_):
        family = [self._process, *getattr(self, "family", [])]
        with contextlib.suppress(psutil.Error):
            family += self._process.children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def holds(self, checkpoint):
        """Leaves the server with `checkpoint`, loaded over random values."""
        live = self.checksums
        self.admin("/weights_checker", {"action": "reset_tensors"})
        assert self.checksums != live
        self.admin("/update_weights_from_disk", {"model_path": str(checkpoint)})
        return self.checksums == live
