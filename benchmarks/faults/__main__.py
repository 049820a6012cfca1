"""Kills or freezes a sender or a receiver at seeded random points of a sync, and checks what the others do.

    python -m benchmarks.faults --faults 500 --jobs 4

A point is a line of crosscard.sync or crosscard.link that the sync runs, and half of the faults land a few milliseconds
after it, so also inside torch and gloo. Every survivor must raise a crosscard error in time, and then either exit with
status 0 or carry on with a restarted or thawed peer. Every version that a receiver reports is compared bit for bit.
With `--hosts`, as root, the receivers are in another network namespace, and every sync goes over `tls`.

    python -m benchmarks.faults --servers --faults 2000 --jobs 10

strikes a trainer, or one of three servers that keep generating, while versions are staged and committed.
No response may come from mixed versions, bear a false stamp, or begin on a server that is behind. `--sabotage` takes a
safeguard away, to show that one would be seen.
"""

import argparse
import contextlib
import gc
import json
import os
import shutil
import statistics
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial

from benchmarks.faults import arena as pairs
from benchmarks.faults.servers import arena as servers
from benchmarks.hosts import two_hosts


def run_here(seeds, options, lines):
    with two_hosts() if options.hosts else contextlib.nullcontext() as hosts:
        run_faults(seeds, options, lines, hosts)


def run_faults(seeds, options, lines, hosts):
    folder = tempfile.mkdtemp(prefix="cc-")  # a TemporaryDirectory would go with the first child that exits
    if options.servers:
        arena, draw = servers.Arena(folder, options.timeout, options.sabotage), servers.Fault.draw
    elif hosts:
        arena, draw = pairs.Arena(folder, options.timeout, hosts), partial(pairs.Fault.draw, transports=["tls"])
    else:
        arena, draw = pairs.Arena(folder, options.timeout), pairs.Fault.draw
    try:
        for fault in map(draw, seeds):
            arena.notes, result = {"place": None}, {}
            try:
                result["seconds"] = arena.run(fault)
            except (AssertionError, EOFError, OSError) as error:
                result["problem"], result["ended"] = repr(error), [player.status() for player in arena.pool]
            arena.clear(everyone="problem" in result)
            line = json.dumps({**vars(fault), **arena.notes, **result})
            print(f"{line}\n", end="", file=lines, flush=True)  # one write, as the jobs share a file
    finally:
        arena.clear(everyone=True)
        shutil.rmtree(folder)


def start_job(*arguments):
    """`run_here`, in a child that has nothing left to import."""
    if pid := os.fork():
        return pid
    try:
        run_here(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def count_states(results):
    """How many faults struck in each state, and how many responses there were."""
    states = {}
    for result in results:
        victim = "trainer" if result["victim"] == servers.TRAINER else "server"
        states.setdefault(result.get("state", "not struck"), Counter())[f"{victim} {result['kind']}"] += 1
    responses = {kind: sum(result[kind] for result in results) for kind in ("whole", *servers.FAULTY)}
    return {"states": states, "responses": responses}


def summarise(results, options):
    summary = {"faults": len(results), "places": len({result["place"] for result in results})}
    summary |= {"timeout": options.timeout, **(count_states(results) if options.servers else {})}
    particular = ("min_servers", "background", "room") if options.servers else ("transport",)
    for key in "kind", *particular, "during", "then":
        summary[key] = Counter(result[key] for result in results)
    for kind in "kill", "freeze":
        if seconds := [each for result in results if result["kind"] == kind for each in result.get("seconds", ())]:
            summary[f"seconds_after_{kind}"] = {"median": statistics.median(seconds), "max": max(seconds)}
    return {**summary, "problems": [result for result in results if "problem" in result]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="the first fault's seed; each next one adds 1")
    parser.add_argument("--timeout", type=float, default=3, help="the deadline in a freeze, in seconds")
    parser.add_argument("--jobs", type=int, default=4, help="faults run at a time; they mostly wait")
    parser.add_argument("--job", type=int, help="run only this job's share, with a line of JSON for each fault")
    parser.add_argument("--log", help="a file to overwrite with a line of JSON for each fault, as it ends")
    parser.add_argument("--hosts", action="store_true", help="between two network namespaces, over tls")
    parser.add_argument("--servers", action="store_true", help="strike a trainer and three servers")
    parser.add_argument("--sabotage", choices=["pause", "refusal", "gate", "stamp"], help="the safeguard to take away")
    options = parser.parse_args()
    if options.sabotage and not options.servers:
        parser.error("--sabotage needs --servers")
    if options.hosts and options.servers:
        parser.error("--hosts does not go with --servers")
    if options.servers:
        servers.preload()
    gc.freeze()  # so that the children's collections leave the shared pages alone
    seeds = range(options.seed, options.seed + options.faults)
    if options.job is not None:
        run_here(seeds[options.job :: options.jobs], options, sys.stdout)
        return 0
    # With no name, as a named one would go with the first child that exits.
    with tempfile.TemporaryFile("a+") if options.log is None else open(options.log, "a+") as lines:
        lines.truncate(0)
        jobs = [start_job(seeds[job :: options.jobs], options, lines) for job in range(options.jobs)]
        statuses = [os.waitpid(job, 0)[1] for job in jobs]
        lines.seek(0)
        summary = summarise([json.loads(line) for line in lines], options)
    print(json.dumps(summary, indent=2))
    return int(any(statuses) or bool(summary["problems"]))


if __name__ == "__main__":
    sys.exit(main())
