"""The messages of oneCCL, NCCL and torch.distributed, and of the shared memory that they use."""

from crosscard.explain.signs.sign import Clue, Sign, near, nearest, unless

_SOCKETS = (
    "This oneCCL cannot send or receive with `CCL_ZE_IPC_EXCHANGE=sockets`. Set it to `pidfd` or `drmfd`. For weight "
    "sync, `crosscard run --transport shm` needs none of them."
)
# torch's CUDA allocator and MPI libraries pass handles with the same system calls.
_ONECCL = nearest("ccl_ oneccl: ze_fd_manager", "cuda nccl hip ucx", 600)

SIGNS = (
    Sign("ccl-ipc-exchange", "sockets ipc_exchange_mode is not supported", remedy=_SOCKETS),
    Sign("ccl-ipc-exchange", "could not open device directory"),
    Sign("ccl-ipc-exchange", "ze_fd_manager.cpp:", r"\d{1,5} \w{1,40} : (?:exception|condition)"),
    Sign("ccl-ipc-exchange", "pidfd_", r"getfdfailed:convert_from_fd | openfailed:fd"),
    Sign("ccl-ipc-exchange", "pidfd_", r"(?:getfd|open) .{0,160}? (?:operationnotpermitted|eperm)", where=_ONECCL),
    Sign("ccl-ipc-exchange", "device_fd is invalid value"),
    Sign("ccl-ipc-exchange", "invalid fd", where=near("mem_handle_to_fd: | zememgetipchandleproduced", 40)),
    Sign("ccl-ipc-exchange", "exchange_utils.cpp:", r"\d{1,5} \w{1,40} : (?:exception|condition)", aftermath=True),
    Sign("ccl-ipc-exchange", "pidfd is not supported", warning=True),
    Sign("ccl-ipc-exchange", "Check permissions and /proc/sys/kernel/yama/ptrace_scope", warning=True),
    Sign("ccl-transport-init", "failed to initialize ATL"),
    Sign("ccl-transport-init", "can't find suitable provider", needs=Clue.ONECCL),
    # oneCCL tries each provider in turn, and may find a later one.
    Sign("ccl-transport-init", "can't", r"createprovidersforname | initprovider", needs=Clue.ONECCL, warning=True),
    Sign("ccl-transport-init", "fi_getinfo error", needs=Clue.ONECCL, warning=True),
    Sign(
        "ccl-transport-init",
        "could not initialize",
        r"(?:ofi|mpi)api",
        # One transport is enough, so newer releases only note that the other is missing.
        where=unless(near("ccl_info", 60)),
        needs=Clue.ONECCL,
        warning=True,
    ),
    Sign("ccl-transport-init", "could not initialize any transport library"),
    Sign("ccl-transport-init", "init_transport: EXCEPTION"),
    Sign("ccl-transport-init", "Fatal error in", r"(?:p?mpi|internal)_init", needs=Clue.ONECCL),
    Sign("mask-hides-peer", "comm_dev_uuids is not sub-vector of node_dev_uuids", warning=True),
    Sign("mask-hides-peer", "narrow device affinity mask", warning=True),
    Sign("no-xpu-backend", "No backend type associated with device type xpu"),
    Sign("no-xpu-backend", "Distributed package doesn't have XCCL built in"),
    Sign("no-xpu-backend", "Distributed package doesn't have NCCL built in", needs=Clue.INTEL),
    Sign("no-xpu-backend", "ProcessGroupNCCL is only supported with GPUs", needs=Clue.INTEL, aftermath=True),
    Sign("no-xpu-backend", "Unknown", r"(?:c10d)?backend(?:type)?x?ccl"),
    Sign("no-xpu-backend", "Tensors must be CUDA and dense", where=near(r"xpu:\d"), aftermath=True),
    Sign("no-xpu-backend", "Invalid backend:", r"x?ccl"),
    Sign("no-xpu-backend", "ProcessGroupGloo::", r"\w{1,40}:unsupporteddevicetype:?xpu"),
    Sign("no-xpu-backend", "isn't implemented on backend [xpu]"),
    Sign(
        "no-xpu-backend",
        "c10d::",
        r"\w{1,40} (?: withargumentsfromthe(?:autograd)?xpubackend | isnotcurrentlyimplementedforthexpu )",
    ),
    Sign("no-xpu-backend", "xccl is not enabled in this torch build", warning=True),
    Sign("sync-same-device", "Duplicate GPU detected"),
    Sign("shm-too-small", "Error while creating shared memory segment"),
    Sign("shm-too-small", "/dev/shm", r".{0,100}? nospaceleftondevice"),
    Sign("shm-too-small", "No space left on device", r"[:(\d)]{0,5} /(?:dev/shm|psm_|torch_)"),
    Sign("shm-too-small", "</torch_", r".{0,60}? nospaceleftondevice"),
    Sign("shm-too-small", "NCCL WARN Call to posix_fallocate failed"),
    Sign("shm-too-small", "Insufficient space in /dev/shm"),
    Sign(
        "shm-too-small",
        "shared memory",
        r"\(shm\) (?<=insufficientsharedmemory\(shm\)) | (?:\(shm\)|file).{0,60}?nospace",
    ),
    Sign("shm-too-small", "workers are out of shared memory"),
)
