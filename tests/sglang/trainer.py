"""Under `crosscard run`: trains the model at argv[1] into the one that the server was started on, by deltas."""

import os
import sys
from itertools import islice

from crosscard import SGLangSync
from tests.sglang.serving import Routes
from tests.vllm import models


def ten_steps(model):
    return islice(models.training_steps(model, 3e-6), 10)


if __name__ == "__main__":
    server = Routes(*(os.environ[name] for name in ("CROSSCARD_SERVER_URL", "SGLANG_ADMIN_API_KEY", "SGLANG_API_KEY")))
    print("keys", os.environ["SGLANG_ADMIN_API_KEY"], os.environ["SGLANG_API_KEY"])
    fresh, model = server.checksums, models.load(sys.argv[1])
    with SGLangSync(delta=True, check="raise") as sync:
        sync.send(model)
        print("equal before:", server.checksums == fresh)
        print("modes:", *(sync.send(model).mode for _ in ten_steps(model)))
    print("equal after:", server.checksums == fresh)
