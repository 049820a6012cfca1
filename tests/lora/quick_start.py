"""The README's trainer, and then how far its training has moved each side. Run as `FOLDER [its arguments]`."""

import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from crosscard.protocol import ROUTE, Inspect
from crosscard.trainer.http_api import HttpApi
from examples import grpo
from tests.lora.adapters import TOKENS, scores
from tests.vllm import models

api = HttpApi(os.environ["CROSSCARD_SERVER_URL"], 120, None, "VLLM_API_KEY")
server = SimpleNamespace(post=lambda route, body: api.request("POST", route, body))
path, checks = sys.argv[sys.argv.index("--model") + 1], []
before = scores(server, path)

handler = logging.Handler()
handler.emit = lambda record: checks.append(record.args[1:]) if "in decoding" in record.msg else None
logging.getLogger("crosscard").addHandler(handler)
logging.getLogger("crosscard").setLevel(logging.INFO)
trainer = grpo.main(["--output", sys.argv[1], *sys.argv[2:]])

model = trainer.model.eval()
if hasattr(model, "disable_adapter"):
    with model.disable_adapter():
        untrained = models.logprobs(model, TOKENS)
else:
    untrained = models.logprobs(models.load(path).to(model.device), TOKENS)
own, theirs = models.logprobs(model, TOKENS) - untrained, scores(server, path) - before
room = api.request("POST", ROUTE, Inspect())["status"]["adapter"]
found = {
    "adapter": bool(room and room["in_use"]),
    "trainer": float(own.abs().mean()),
    "server": float(theirs.abs().mean()),
}
found |= {"correlation": float(torch.corrcoef(torch.stack([own, theirs]))[0, 1]), "steps": trainer.state.global_step}
found |= {"checks": len(checks), "widest": max(max(each[:2]) / each[2] for each in checks)}
Path(sys.argv[1], "found.json").write_text(json.dumps(found))
