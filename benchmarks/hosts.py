"""Two network namespaces that stand for two hosts. Needs root and iproute2."""

import contextlib
import ctypes
import os
import subprocess

ADDRESSES = ("10.203.0.1", "10.203.0.2")
INTERFACE = "wire"
_CLONE_NEWNET = 0x40000000


def _run(line):
    subprocess.run(line.split(), check=True, timeout=30)


@contextlib.contextmanager
def two_hosts(rate=None):
    """Yields each host's command prefix. A `rate`, such as `1gbit`, limits the link between them each way."""
    names = [f"crosscard-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {INTERFACE} netns {names[0]} type veth peer name {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} link set {INTERFACE} up")
            if rate:
                _run(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {rate} burst 128kb latency 50ms")
        yield [["ip", "netns", "exec", name] for name in names]


def enter(host):
    """Move this thread to a host from `two_hosts`, with the threads and processes that it starts from now on."""
    with open(f"/run/netns/{host[-1]}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {host[-1]}")
