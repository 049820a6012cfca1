"""Kills or freezes a sender or a receiver at seeded random points of a sync, and checks what the others do.

    python -m benchmarks.faults --faults 500 --jobs 4

A point is a line of crosscard.sync that the sync runs, and half of the faults land a few milliseconds after it, so
also inside torch and gloo. Every survivor must raise a crosscard error in time, and then either exit with status 0 or
carry on with a restarted or thawed peer. Every version that a receiver reports is compared bit for bit.
"""

import argparse
import gc
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter

from benchmarks.faults.arena import Arena, Fault


def run_here(seeds, timeout):
    gc.freeze()  # so that the children's collections leave the shared pages alone
    folder = tempfile.mkdtemp(prefix="cc-")  # a TemporaryDirectory would go with the first child that exits
    arena = Arena(folder, timeout)
    try:
        for fault in map(Fault.draw, seeds):
            arena.place, result = None, {}
            try:
                result["seconds"] = arena.run(fault)
            except (AssertionError, EOFError, OSError) as error:
                result["problem"], result["ended"] = repr(error), [player.status() for player in arena.pool]
            arena.clear(everyone="problem" in result)
            line = json.dumps({**vars(fault), "place": arena.place, **result})
            print(f"{line}\n", end="", flush=True)  # one write, as the jobs share a file
    finally:
        arena.clear(everyone=True)
        shutil.rmtree(folder)


def summarise(results, timeout):
    summary = {"faults": len(results), "places": len({result["place"] for result in results}), "timeout": timeout}
    for key in "kind", "transport", "during", "then":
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
    options = parser.parse_args()
    if options.job is not None:
        run_here(range(options.seed, options.seed + options.faults)[options.job :: options.jobs], options.timeout)
        return 0
    with tempfile.NamedTemporaryFile() as file, open(file.name, "a+") as lines:
        command = [sys.executable, "-m", __package__, *sys.argv[1:]]
        jobs = [subprocess.Popen([*command, f"--job={job}"], stdout=lines) for job in range(options.jobs)]
        statuses = [job.wait() for job in jobs]
        lines.seek(0)
        summary = summarise([json.loads(line) for line in lines if line.startswith("{")], options.timeout)
    print(json.dumps(summary, indent=2))
    return int(any(statuses) or bool(summary["problems"]))


if __name__ == "__main__":
    sys.exit(main())
