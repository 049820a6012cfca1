"""Starts and talks to a real `vllm serve` on the CPU or on a card."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch

from tests.ports import free_port
from tests.vllm import models

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
BACKEND = ("--weight-transfer-config", '{"backend": "crosscard"}')
PROBE = ("--worker-extension-cls", "tests.vllm.probe.Probe")
FLAGS = ("--max-model-len", "256", "--enforce-eager", "--logprobs-mode", "processed_logprobs")
# vLLM's default mode, compiled and with graphs, in little enough memory that several servers share a card.
CARD_FLAGS = ("--max-model-len", "256", "--max-num-seqs", "8", "--attention-backend", "TRITON_ATTN")
CARD_FLAGS += ("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.1")
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # the worker is in the engine's, as on one card
CARD_ENVIRONMENT = {"VLLM_TARGET_DEVICE": None, "OMP_NUM_THREADS": "4"}

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(**changes):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CROSSCARD_")}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    merged = inherited | ENVIRONMENT | {"PYTHONPATH": path} | changes
    return {name: value for name, value in merged.items() if value is not None}


def events(url, body, headers):
    """The reply, as a list, or each event of a stream. For an error, its status."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"} | headers)
    try:
        with _opener.open(request, timeout=300) as response:
            lines = [line.removeprefix(b"data: ") for line in response.read().splitlines()]
    except urllib.error.HTTPError as error:
        return error.code
    return [json.loads(line) for line in lines if line.startswith(b"{")]


class Served:
    """One server. `address` is its CROSSCARD_ADDRESS, or None to leave that unset."""

    def __init__(self, model, folder, *flags, address=None, on_card=False, **variables):
        port = free_port()
        flags = (*(CARD_FLAGS if on_card else FLAGS), *flags)
        variables = (CARD_ENVIRONMENT if on_card else {}) | variables
        self.model, self.address, self.url = model, address and str(address), f"http://127.0.0.1:{port}"
        self._log = Path(folder, f"server-{port}.log")
        self._command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        self._command += ["--host", "127.0.0.1", "--port", str(port)]
        self._environment = environment(**{"VLLM_SERVER_DEV_MODE": "1", "CROSSCARD_ADDRESS": self.address} | variables)

    def start(self):
        with self._log.open("a") as log:
            self._process = psutil.Popen(self._command, env=self._environment, stdout=log, stderr=subprocess.STDOUT)
        return self

    def wait(self):
        deadline = time.monotonic() + 600
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.get("/health")
                self._family = self._process.children(recursive=True)
                return self
            time.sleep(0.5)
        self.kill()
        raise RuntimeError(f"vLLM did not start:\n{self.log[-6000:]}")

    def process(self, title):
        if title == "front end":
            return self._process
        (found,) = [process for process in self._family if f"VLLM::{title}" in process.cmdline()]
        return found

    def kill(self):
        family = [self._process, *getattr(self, "_family", [])]
        with contextlib.suppress(psutil.Error):
            family += self._process.children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()

    def __enter__(self):
        return self.start().wait()

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, path):
        return self._open(urllib.request.Request(self.url + path), 60)

    def post(self, path, body=None, timeout=120):
        headers = {"Content-Type": "application/json"}
        return self._open(urllib.request.Request(self.url + path, json.dumps(body or {}).encode(), headers), timeout)

    def rpc(self, method, *args):
        return self.post("/collective_rpc", {"method": method, "args": args})["results"]

    def status(self):
        return self.post("/v1/crosscard", {"type": "Inspect"})["status"]

    def metric(self, name):
        with _opener.open(f"{self.url}/metrics", timeout=60) as response:
            return sum(float(line.split()[-1]) for line in response if line.startswith(f"vllm:{name}{{".encode()))

    @property
    def paused(self):
        return self.get("/is_paused")["is_paused"]

    def logprobs(self, tokens):
        reply = self.post("/v1/completions", {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0})
        positions = reply["choices"][0]["prompt_logprobs"][1:]
        return torch.tensor([at[str(token)]["logprob"] for at, token in zip(positions, tokens[1:], strict=True)])

    def generate(self, tokens, length, timeout=120):
        """The log-probabilities of a greedy continuation."""
        return tuple(self.continuation(tokens, length, timeout)["token_logprobs"])

    def continuation(self, tokens, length, timeout=120):
        """The tokens of a greedy continuation, with their log-probabilities."""
        body = {"prompt": tokens, "max_tokens": length, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        body["return_tokens_as_token_ids"] = True  # some servers here have no tokenizer
        return self.post("/v1/completions", body, timeout)["choices"][0]["logprobs"]

    def complete(self, body, headers=None, path="/v1/completions"):
        key = self._environment.get("VLLM_API_KEY")
        return events(self.url + path, body, (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {}))

    def _open(self, request, timeout):
        if key := self._environment.get("VLLM_API_KEY"):
            request.add_header("Authorization", f"Bearer {key}")
        with _opener.open(request, timeout=timeout) as response:
            return json.loads(response.read() or "null")


def assert_exact_after_ten_deltas(sync, model, servers, folder):
    """Ten optimiser steps, each synced as a delta, leave every worker with what a fresh dense load gives."""
    assert sync.send(model).mode == "dense"
    for _ in islice(models.training_steps(model, 3e-6), 10):
        report = sync.send(model)
        assert (report.mode, report.verified, report.repaired) == ("delta", "weights", ())
        assert 0 < report.changed < 0.5
    model.save_pretrained(folder)
    for server in servers:
        assert not any(server.rpc("differences_from", str(folder)))
        assert all(server.rpc("differences_from", server.model))  # so the weights did move
        assert not server.paused


def assert_refuses_to_load_from_elsewhere(server, checkpoint):
    calls = [
        {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint)}},
        {"method": "update_config", "args": [{"load_config": {"load_format": "dummy"}}]},
        {"method": "execute_method", "args": ["load_model"]},
        {"method": "__setattr__", "args": ["rank", "1"]},
        {"method": "_crosscard_call", "args": [""]},
        {"method": ["reload_weights"]},
    ]
    for call in calls:
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            server.post("/collective_rpc", call)
        assert b"CROSSCARD_ALLOW_WORKER_RPC=1" in refusal.value.read()
