"""A script whose last act is a sync. Run as `ROLE FOLDER`, with late_gloo.c preloaded."""

import atexit
import ctypes
import sys


@atexit.register  # first, so that it runs last
def hold_the_gil():
    """A thread that wants the GIL now gets it only once the interpreter is shutting down."""
    sys.setswitchinterval(100)
    ctypes.PyDLL(None).usleep(400_000)


def main(role, folder):
    import torch
    import torch.distributed as dist

    from crosscard import Receiver, Sender

    address, weight = f"{folder}/sync", torch.ones(8, 8)
    if role == "receiver":
        end = Receiver(address, {"weight": weight})
        end.receive()
    elif role == "sender":
        end = Sender(address, transport="gloo")
        end.send({"weight": weight})
    else:
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=int(role))
        shard = DTensor.from_local(weight[:4], init_device_mesh("cpu", (2,)), [Shard(0)])
        end = Sender(address)
        end.send({"weight": shard})
    return end


if __name__ == "__main__":
    never_closed = main(*sys.argv[1:])
    # Not by `print`, which would give up the GIL.
    delays = b"%d" % ctypes.c_int.in_dll(ctypes.CDLL(None), "delays").value
    ctypes.PyDLL(None).write(1, delays, len(delays))
