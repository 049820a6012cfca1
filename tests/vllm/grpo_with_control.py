"""Runs the GRPO example with the sync left out, then as it is, and writes what each run logged."""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

from trl.generation.vllm_generation import VLLMGeneration

import crosscard
from examples import grpo

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
arguments = ["--in-turn", "--steps", str(steps), "--output", str(folder / "output"), *sys.argv[3:]]
crosscard.enable_trl()  # which patches the same method
with mock.patch.object(VLLMGeneration, "sync_weights"):  # first, while the server holds the starting weights
    unsynced = grpo.main(arguments).state.log_history
gc.collect()
synced = grpo.main(arguments).state.log_history
(folder / "logs.json").write_text(json.dumps({"unsynced": unsynced[:steps], "synced": synced[:steps]}))
