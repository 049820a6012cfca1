"""A script whose last act is a sync. Run as `ROLE FOLDER`, with late_gloo.c preloaded."""

import atexit
import ctypes
import sys

# Runs last, and keeps the GIL: a thread that wants it then is still waiting when the interpreter shuts down.
atexit.register(ctypes.PyDLL(None).usleep, 600_000)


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
    print(ctypes.c_int.in_dll(ctypes.CDLL(None), "delays").value)
