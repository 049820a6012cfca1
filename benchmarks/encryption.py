"""What encryption costs: dense syncs over the `tls` and `gloo` transports, in turns, between two processes.

python -m benchmarks.encryption [--device cuda] [--gb 2] [--hosts]
"""

import argparse
import contextlib
import multiprocessing
import secrets
import statistics

import torch

import crosscard
from benchmarks.hosts import ADDRESSES, enter, two_hosts
from crosscard.link.address import free_port
from crosscard.sync.transport import tls

TRANSPORTS = ("gloo", "tls")
TENSOR_BYTES = 32 << 20
WARM_UP = 1


def make_weights(options):
    count = max(1, round(options.gb * 1e9 / TENSOR_BYTES))
    return {f"w{n}": torch.zeros(TENSOR_BYTES // 2, dtype=torch.bfloat16, device=options.device) for n in range(count)}


def turns(options):
    return [name for turn in range(WARM_UP + options.repeats) for name in TRANSPORTS[:: -1 if turn % 2 else 1]]


def receive(options, host, addresses, token):
    if host:
        enter(host)
    weights = make_weights(options)
    receivers = {name: crosscard.Receiver(addresses[name], weights, token=token) for name in TRANSPORTS}
    for name in turns(options):
        receivers[name].receive()


def free_address(host):
    return f"tcp://{host}:{free_port(host)}"


def main(options):
    tls.LANES = options.lanes
    with contextlib.ExitStack() as stack:
        here, there = stack.enter_context(two_hosts()) if options.hosts else (None, None)
        if here:
            enter(here)
        addresses = {name: free_address(ADDRESSES[0] if here else "127.0.0.1") for name in TRANSPORTS}
        token = secrets.token_hex(32)
        other = multiprocessing.get_context("spawn").Process(target=receive, args=(options, there, addresses, token))
        other.start()
        stack.callback(other.kill)
        senders = {
            name: stack.enter_context(crosscard.Sender(addresses[name], transport=name, delta=False, token=token))
            for name in TRANSPORTS
        }
        weights, seconds = make_weights(options), {name: [] for name in TRANSPORTS}
        for tensor in weights.values():
            tensor.view(torch.int16).random_(1 << 14)
        for name in turns(options):
            for tensor in weights.values():  # so that the checksum would show a sync that moved nothing
                tensor.view(torch.int16).add_(1)
            torch.get_device_module(options.device).synchronize()
            report = senders[name].send(weights)
            if report.repaired or report.verified != "weights":
                raise SystemExit(f"A sync over {name} was not exact: {report}")
            seconds[name].append(report.seconds)
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in seconds.items()}
    print(
        f"{report.dense_bytes / 1e9:.2f} GB on {options.device}, {options.lanes} lane(s), median of {options.repeats}"
    )
    for name, median in medians.items():
        speed, ratio = report.dense_bytes / median / 1e9, medians["gloo"] / median
        print(f"{name:5}{median * 1e3:8.0f} ms {speed:6.2f} GB/s {ratio:6.2f}x gloo")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--lanes", type=int, default=tls.LANES)
    parser.add_argument("--hosts", action="store_true", help="between two network namespaces, as root; else loopback")
    main(parser.parse_args())
