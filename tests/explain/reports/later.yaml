- source: https://github.com/Comfy-Org/ComfyUI/issues/12360
  finding: true-oom
  log: |2
    torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)
    Currently allocated     : 14.81 GiB
    Requested               : 320.00 MiB
    Free (according to CUDA): 0 bytes
- source: https://github.com/Comfy-Org/ComfyUI/issues/7004
  finding: true-oom
  log: |2
    scaled_dot_product_attention OOMed: switched to slice attention
    out of memory error, increasing steps and trying again 4
    KSampler : XPU out of memory. Tried to allocate 128.00 GiB. GPU 0 has a total capacity of 15.56 GiB. Of the allocated memory 2.50 GiB is allocated by PyTorch, and 39.26 MiB is reserved by PyTorch but unallocated.
- source: https://github.com/Comfy-Org/ComfyUI/issues/8767
  finding: true-oom
  log: |2
    - **Exception Message:** XPU out of memory. Tried to allocate 5.12 GiB (GPU 0; 15.11 GiB total capacity; 13.40 GiB already allocated; 13.90 GiB reserved in total by PyTorch)
- source: https://github.com/NVIDIA/nccl/issues/525
  finding: shm-too-small
  log: |2
    [3] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device
    [3] include/shm.h:48 NCCL WARN Error while creating shared memory segment nccl-shm-recv-77ab-1-2-3 (size 9637888)
- source: https://github.com/huggingface/accelerate/issues/3664
  finding: none
  log: |2
    Rank 0 using XPU 0
    2025:07:26-11:00:20:(5537) |CCL_WARN| did not find MPI-launcher specific variables, switch to ATL/OFI, to force enable ATL/MPI set CCL_ATL_TRANSPORT=mpi
    2025:07:26-11:00:20:(5537) |CCL_WARN| could not get local_idx/count from environment variables, trying to get them from ATL
    2025:07:26-11:00:20:(5537) |CCL_INFO| initializing level-zero api
- source: https://github.com/huggingface/trl/issues/3654
  finding: sync-shape-mismatch
  log: |2
    Traceback (most recent call last):
    .....
    .../site-packages/vllm/model_executor/layers/linear.py", line 1131, in weight_loader
          assert param_data.shape == loaded_weight.shape
          AssertionError
- source: https://github.com/intel/compute-runtime/issues/806
  finding: no-device
  log: |2
    ZE_LOADER_DEBUG_TRACE:Load Library of libze_intel_vpu.so failed with libze_intel_vpu.so: cannot open shared object file: No such file or directory
    ZE_LOADER_DEBUG_TRACE:0 Drivers Discovered
    [opencl:gpu][opencl:1] Intel(R) OpenCL Graphics, Intel(R) Arc(TM) Graphics OpenCL 3.0 NEO  [25.04.32460]
- source: https://github.com/intel/compute-runtime/issues/832
  finding: no-device
  log: |2
    ZE_LOADER_DEBUG_TRACE:Loading Driver libze_intel_gpu.so.1
    ZE_LOADER_DEBUG_TRACE:Load Library of libze_intel_gpu.so.1 failed with libze_intel_gpu.so.1: cannot open shared object file: No such file or directory
    [opencl:gpu][opencl:1] Intel(R) OpenCL Graphics, Intel(R) UHD Graphics 750 OpenCL 3.0 NEO  [23.43.027642]
- source: https://github.com/intel/compute-runtime/issues/952
  finding: out-of-resources
  log: |2
    [rank2]:   File "/srv/job/train.py", line 80, in step
    [rank2]:     loss = net(batch).loss
    [rank2]: RuntimeError: level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/383
  finding: none
  log: |2
    /opt/env/torchvision/io/image.py:13: UserWarning: Failed to load image Python extension:
    [0]: _DeviceProperties(name='Intel(R) Arc(TM) A770 Graphics', platform_name='Intel(R) Level-Zero', support_fp64=0, total_memory=15473MB)
    RuntimeError: An OpenCL error occurred: -6
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/4724
  finding: none
  log: |2
    L0 build module failed. Log:
    error: undefined reference to `__internal_intel_sub_group_2d_block_read_16b_16r8x4c_cache_controls'
    error: backend compiler failed build.
    Error during Intel loadBinary: Triton Error [ZE]: 0x70000004
- source: https://github.com/intel/llm-scaler/issues/463
  finding: false-oom
  log: |2
    ZE_AFFINITY_MASK=0,1
    torch.xpu.device_count() = 2
      File "/opt/env/site-packages/torch/xpu/__init__.py", line 181, in _lazy_init
    RuntimeError: level_zero backend failed with error: 2147483646 (UR_RESULT_ERROR_UNKNOWN)
- source: https://github.com/intel/llm-scaler/issues/486
  finding: p2p-unavailable
  log: |2
    $ ZE_AFFINITY_MASK=0,1 CCL_TOPO_P2P_ACCESS=0 CCL_ZE_IPC_EXCHANGE=sockets vllm serve /models/moe --tensor-parallel-size 2
    > File ".../vllm/v1/executor/abstract.py", line 126, in determine_available_memory
    >     return self.collective_rpc("determine_available_memory")
    > RuntimeError: Worker failed with error 'oneCCL: ze_call.cpp:28 do_call: EXCEPTION: ze error at zeMemOpenIpcHandle, code: ZE_RESULT_ERROR_INVALID_ARGUMENT'
- source: https://github.com/intel/llvm/issues/17535
  finding: no-device
  log: |2
    lit.py: error: Cannot detect device aspect for level_zero:gpu
    Platforms: 0
    default_selector()      : No device of requested type available.
- source: https://github.com/modelscope/ms-swift/issues/6884
  finding: sync-shape-mismatch
  log: |2
    INFO:     127.0.0.1:40072 - "POST /update_flattened_params/ HTTP/1.1" 200 OK
    (EngineCore_DP0 pid=2234) ERROR 12-03 10:20:23 [core.py:780] Invocation of collective_rpc method failed
    (EngineCore_DP0 pid=2234) ERROR 12-03 10:20:23 [core.py:780]   File "/opt/env/vllm/v1/engine/core.py", line 416, in collective_rpc
    (EngineCore_DP0 pid=2234) ERROR 12-03 10:20:23 [core.py:780]   File "/opt/env/vllm/model_executor/layers/linear.py", line 1300, in weight_loader
    (EngineCore_DP0 pid=2234) ERROR 12-03 10:20:23 [core.py:780]     assert param_data.shape == loaded_weight.shape
    (EngineCore_DP0 pid=2234) ERROR 12-03 10:20:23 [core.py:780] AssertionError
- source: https://github.com/pytorch/pytorch/issues/90102
  finding: triton-toolchain
  log: |2
      File "/opt/env/site-packages/triton/compiler.py", line 1169, in _build
        ret = subprocess.check_call(cc_cmd)
      File "/usr/lib/python3.10/subprocess.py", line 369, in check_call
        raise CalledProcessError(retcode, cmd)
    subprocess.CalledProcessError: Command '['/usr/bin/gcc', '/tmp/tmpk2x9/main.c', '-O3', '-I/usr/local/cuda/include']' returned non-zero exit status 1.
- source: https://github.com/unslothai/unsloth/issues/8632
  finding: none
  log: |2
    Hardware detected: XPU - Intel(R) Arc(TM) 140T GPU (16GB)
    [torchao.kernel.intmm|WARNING]Warning: Detected no triton, on systems without Triton certain kernels will not work
    {"timestamp": "2026-08-11T03:10:09.806266Z", "level": "info", "event": "request_completed", "path": "/api/health", "status_code": 200}
- source: https://github.com/unslothai/unsloth/issues/9524
  finding: none
  log: |2
    Loading base model...
    RuntimeError: Expected all tensors to be on the same device, but found at least two devices, xpu:0 and cpu!
- source: https://github.com/vllm-project/vllm/issues/7466
  finding: none
  log: |2
      File "/opt/env/torch/distributed/rendezvous.py", line 231, in _get_env_or_raise
    ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, but not set
