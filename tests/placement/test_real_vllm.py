import os
import sys
from pathlib import Path

import pytest

from crosscard.placement.host import inspect_host
from crosscard.placement.names import Device
from crosscard.placement.plan import default_choice, plan
from crosscard.placement.request import read_request
from crosscard.placement.server import EXTENSION
from tests.vllm.xpu_host import parse_serve, vllm_release


@pytest.mark.vllm
def test_vllm_reads_the_planned_command_as_we_do(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 8001\npipeline_parallel_size: 3\ntensor-parallel-size: 4\n")
    vllm = Path(sys.executable).with_name("vllm")
    command = f"{vllm} serve M --config {tmp_path}/c.yaml --tensor-parallel=2 --api_key one two"
    request = read_request("python t.py", None, [command], lora=True)
    host = inspect_host(request, Device.CPU, os.environ, dry_run=True)
    server, trainer = plan(request, host, default_choice(request)).roles.values()
    install = host.vllm["server"]
    assert (install.release, install.has_plugin) == (vllm_release(), True)

    parsed = parse_serve(server.command[1:])
    assert (parsed["host"], parsed["port"]) == (server.endpoint.host, server.endpoint.port) == ("127.0.0.1", 8001)
    assert parsed["tensor_parallel_size"] * parsed["pipeline_parallel_size"] == len(server.cards) == 6
    assert parsed["logprobs_mode"] == "processed_logprobs"
    assert (parsed["enable_lora"], parsed["max_lora_rank"]) == (True, 64)
    assert (parsed["api_key"], trainer.env["VLLM_API_KEY"]) == (["one", "two"], "one")
    if install.has_transfer_api:
        assert "crosscard" in str(parsed["weight_transfer_config"])
    else:
        assert parsed["worker_extension_cls"] == EXTENSION
