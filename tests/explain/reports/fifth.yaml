- source: https://github.com/intel/intel-extension-for-pytorch/issues/266
  finding: no-device
  log: |2
    /opt/env/intel_extension_for_pytorch/xpu/lazy_init.py:73: UserWarning: DPCPP Device count is zero! (Triggered internally at /build/csrc/runtime/Device.cpp:116.)
    /srv/try.py:5: UserWarning: dpcppSetDevice: device_id is out of range (Triggered internally at /build/csrc/runtime/Device.cpp:151.)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/292
  finding: no-device
  log: |2
    UserWarning: Failed to load image Python extension
    RuntimeError: Number of dpcpp devices should be greater than zero!
- source: https://github.com/pytorch/pytorch/issues/150260
  finding: no-device
  log: |2
    >>> import torch
    >>> torch.xpu.is_available()
    False
- source: https://github.com/intel/intel-extension-for-pytorch/issues/702
  finding: no-device
  log: |2
    /opt/env/intel_extension_for_pytorch/llm/__init__.py:9: UserWarning: failed to use huggingface generation fuctions due to: No module named 'transformers'.
    2.3.110+xpu
    /opt/env/torch/xpu/__init__.py:57: UserWarning: XPU device count is zero! (Triggered internally at /build/c10/xpu/XPUFunctions.cpp:50.)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/285
  finding: no-fp64
  log: |2
    RuntimeError: Native API failed. Native API returns: -996 (Function exists but address is not available)
    invalid_kernel("uses-fp64-math")
- source: https://github.com/vladmandic/sdnext/issues/2011
  finding: no-fp64
  log: |2
    RuntimeError: The GPU device does not support Double (Float64) operations!
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/6063
  finding: triton-toolchain
  log: |2
    device architecture not recognized: 21483225088
      File "/opt/env/triton/backends/intel/compiler.py", line 478, in make_zebin
      File "/usr/lib/python3.10/subprocess.py", line 526, in run
    subprocess.CalledProcessError: Command '['ocloc', 'compile', '-file', '/tmp/tmpq1/k.spv', '-spirv_input', '-device', '', '-options', '']' returned non-zero exit status 255.
- source: https://github.com/intel/torch-xpu-ops/issues/2029
  finding: triton-toolchain
  log: |2
    C:\Temp\tmpa8k2\main.cpp(12,10): fatal error: 'level_zero/ze_api.h' file not found
      File "C:\env\Lib\site-packages\torch\_inductor\graph.py", line 2238, in codegen
    torch._inductor.exc.InductorError: CalledProcessError: Command '['icpx', 'C:\\Temp\\tmpa8k2\\main.cpp']' returned non-zero exit status 1.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/3871
  finding: none
  log: |2
      File "/opt/env/triton/compiler/compiler.py", line 422, in _init_handles
    RuntimeError: Triton Error [ZE]: 0x78000018
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/7477
  finding: single-alloc-limit
  log: |2
    FAILED test_strides.py::test_large - torch.OutOfMemoryError: XPU out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total capacity of 15.11 GiB of which 15.11 GiB is free. Of the allocated memory 1024 bytes is allocated by PyTorch, and 2.00 MiB is reserved by PyTorch but unallocated.
- source: https://github.com/verl-project/verl/issues/6256
  finding: sync-name-mismatch
  log: |2
    WorkerProc hit an exception.
      File "verl/workers/rollout/vllm_rollout/utils.py", line 256, in update_weights_from_ipc
      File "vllm/model_executor/models/qwen3_moe.py", line 640, in load_weights
    KeyError: 'embed_tokens.weight'
- source: https://github.com/vllm-project/vllm/issues/23025
  finding: none
  log: |2
    (VllmWorker rank=0 pid=415) ERROR 08-16 09:05:16 [multiproc_executor.py:511]   File "/opt/env/vllm/model_executor/models/glm4_moe.py", line 531, in load_weights
    (VllmWorker rank=0 pid=415) ERROR 08-16 09:05:16 [multiproc_executor.py:511]     param = params_dict[name_mapped]
    (VllmWorker rank=0 pid=415) ERROR 08-16 09:05:16 [multiproc_executor.py:511] KeyError: 'layers.1.mlp.experts.w13_weight'
    ERROR 08-16 09:05:17 [core.py:632] EngineCore failed to start.
- source: https://github.com/vllm-project/vllm/issues/9207
  finding: none
  log: |2
      File "/opt/env/vllm/worker/model_runner.py", line 1607, in execute_model
      File "/opt/env/vllm/lora/worker_manager.py", line 211, in add_adapter
    RuntimeError: The size of tensor a (1024) must match the size of tensor b (4096) at non-singleton dimension 0
- source: https://github.com/intel/intel-extension-for-pytorch/issues/754
  finding: runtime-lib-clash
  log: |2
    torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:
    ImportError: libsycl.so.7: cannot open shared object file: No such file or directory
- source: https://github.com/intel/intel-extension-for-pytorch/issues/621
  finding: runtime-lib-clash
  log: |2
    /opt/env/torchvision/io/image.py:13: UserWarning: Failed to load image Python extension: 'libjpeg.so.8: cannot open shared object file: No such file or directory'
    Traceback (most recent call last):
      File "/opt/env/intel_extension_for_pytorch/utils/_proxy_module.py", line 2, in <module>
    ImportError: /opt/env/intel_extension_for_pytorch/lib/libintel-ext-pt-gpu.so: undefined symbol: _ZNK4sycl3_V16device3hasENS0_6aspectE
- source: https://github.com/clearlinux/distribution/issues/2907
  finding: device-lost
  log: |2
    08:12:40 kernel: i915 0000:00:02.0: [drm] *ERROR* GT0: GUC: Engine reset failed on 0:0 (rcs0) because 0x00000000
    08:12:40 kernel: i915 0000:00:02.0: [drm] Resetting chip for GuC failed to reset engine mask=0x1
- source: https://github.com/intel/compute-runtime/issues/999
  finding: device-lost
  log: |2
    [  611.204] xe 0000:07:00.0: [drm] Tile0: GT0: Check job timeout: seqno=412, lrc_seqno=412, guc_id=14, not started
- source: https://github.com/ofiwg/libfabric/issues/7324
  finding: none
  log: |2
    node1:pid5027.hello: Unable to create send CQ of size 5080 on mlx5_0: Cannot allocate memory
    node1:pid5027: PSM3 can't open nic unit: 0 (err=23)
- source: https://github.com/ggml-org/ggml/issues/1072
  finding: out-of-resources
  log: |2
    vae compute buffer size: 2496.00 MB(VRAM)
    Native API failed. Native API returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)
- source: https://github.com/pytorch/pytorch/issues/142096
  finding: no-xpu-backend
  log: |2
    [rank0]: NotImplementedError: The operator 'c10d::allgather_' is not currently implemented for the XPU device.
- source: https://github.com/intel/torch-xpu-ops/issues/4098
  finding: none
  log: |2
    RuntimeError: Could not find the default backend type 1 for Process Group with name gloo.
- source: https://github.com/intel/compute-runtime/issues/980
  finding: host-ram-mirror
  log: |2
    torch 2.14.0+xpu, ZE_AFFINITY_MASK=0,1
    [ 902.1] python invoked oom-killer: gfp_mask=0x140dc2, order=0
    [ 902.1]  ttm_pool_alloc+0x1a4/0x5d0 [ttm]
    [ 902.1]  xe_gem_prime_import+0x9c/0x170 [xe]
    [ 902.2] Out of memory: Killed process 7711 (python) total-vm:61203344kB, anon-rss:1802112kB
