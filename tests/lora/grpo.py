"""GRPO with LoRA in both modes: as it is, with a stale adapter, and with a wrong one. Run as `any MODEL FOLDER`."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from peft import LoraConfig

import crosscard
from crosscard.integrations.trl.connection import ServerConnection
from tests.vllm.trl_trainers import folder, grpo

send = ServerConnection.send


def stale():
    """Only the first version is sent."""
    sent = []
    return mock.patch.object(ServerConnection, "send", lambda *given: sent or sent.append(send(*given)))


@contextmanager
def wrong():
    """Each version is sent with twice its scaling factor."""

    def scaled(connection, model):
        layers = [module for module in model.modules() if hasattr(module, "scale_layer")]
        for layer in layers:
            layer.scale_layer(2)
        send(connection, model)
        for layer in layers:
            layer.unscale_layer(2)

    with mock.patch.object(ServerConnection, "send", scaled):
        yield


logs = {}
for mode in "auto", "merge":
    for fault in stale, wrong, nullcontext:
        crosscard.enable_trl(lora=mode, check="raise" if fault is nullcontext else None)
        with fault():
            trainer = grpo(peft_config=LoraConfig(r=4, lora_alpha=64, target_modules="all-linear"))
            trainer.train()
        logs[f"{mode} {fault.__name__}"] = [step for step in trainer.state.log_history if "loss" in step]
Path(folder, "logs.json").write_text(json.dumps(logs))
