"""Runs the GRPO example with the sync left out, then as it is, and writes what each run logged."""

import json
import sys
from pathlib import Path
from unittest import mock

from trl.generation.vllm_generation import VLLMGeneration

from examples import grpo

folder = Path(sys.argv[1])
arguments = ["--steps", "3", "--output", str(folder / "output")]
with mock.patch.object(VLLMGeneration, "sync_weights"):  # first, while the server holds the starting weights
    unsynced = grpo.main(arguments).state.log_history
synced = grpo.main(arguments).state.log_history
(folder / "logs.json").write_text(json.dumps({"unsynced": unsynced[:3], "synced": synced[:3]}))
