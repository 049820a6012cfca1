"""A script that forks between syncs, and whose children end in every way. Run as `ADDRESS TRANSPORT`."""

import gc
import os
import signal
import sys

from tests.sync.pairs import Pair, assert_same, model, nudge

address, transport = sys.argv[1:]
weights, held = model(), model(seed=50)
pair = Pair(address, held, transport=transport, delta=True)
pair.sync(weights)
for seed, way in enumerate(["exit", "close", "drop", "sync"]):
    if not (child := os.fork()):
        signal.alarm(30)
        if way == "close":
            pair.sender.close()
            pair.receivers[0].close()
        elif way == "drop":
            del pair
            gc.collect()
        elif way == "sync":
            with Pair(f"{address}-child", held, transport=transport) as own:
                own.sync(weights)
        sys.exit(7)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    nudge({"bias": weights["bias"]}, 0.5, seed)
    print(way, status, pair.sync(weights).mode, flush=True)
    assert_same(weights, held)
