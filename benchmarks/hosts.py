"""Two network namespaces that stand for two hosts. Needs root and iproute2."""

import contextlib
import os
import subprocess

ADDRESSES = ("10.203.0.1", "10.203.0.2")
INTERFACE = "wire"


def _run(line):
    subprocess.run(line.split(), check=True, timeout=30)


@contextlib.contextmanager
def two_hosts(rate):
    """Yields each host's command prefix. The link between them carries `rate`, such as `1gbit`, each way."""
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
            _run(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {rate} burst 128kb latency 50ms")
        yield [["ip", "netns", "exec", name] for name in names]
