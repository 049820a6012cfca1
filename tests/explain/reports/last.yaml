- source: https://github.com/ggml-org/llama.cpp/issues/25692
  finding: device-lost
  log: |2
    Aug 20 09:14:02 box kernel: xe 0000:03:00.0: [drm] Tile0: GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=6, state=0x3
    Aug 20 09:14:02 box kernel: xe 0000:03:00.0: [drm] Xe device coredump has been created
- source: https://github.com/ggml-org/llama.cpp/issues/9106
  finding: none
  log: |2
    MKL Warning: Incompatible OpenCL driver version. GPU performance may be reduced.
    Native API failed. Native API returns: -2 (PI_ERROR_DEVICE_NOT_AVAILABLE) -2 (PI_ERROR_DEVICE_NOT_AVAILABLE)
- source: https://github.com/huggingface/trl/issues/3158
  finding: sync-same-device
  log: |2
        self.pynccl_comm = PyNcclCommunicator(pg, device="cuda:0")
    NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 40
    RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/262
  finding: none
  log: |2
      File "/opt/env/torch/nn/modules/module.py", line 1102, in _call_impl
    RuntimeError: isTuple()INTERNAL ASSERT FAILED at "aten/src/ATen/core/ivalue_inl.h":1400, please report a bug to PyTorch. Expected Tuple but got String
- source: https://github.com/intel/ipex-llm/issues/12765
  finding: igpu-selected
  log: |2
    found 2 SYCL devices:
    | 0| [level_zero:gpu:0]|               Intel Arc A730M Graphics|    1.5|    384|    1024|   32| 12160M|
    | 1| [level_zero:gpu:1]|                 Intel Iris Xe Graphics|    1.5|     96|     512|   32| 30000M|
    Build program log for 'Intel(R) Iris(R) Xe Graphics':
     -11 (PI_ERROR_BUILD_PROGRAM_FAILURE)
    time=2025-02-02T10:20:46.281+08:00 level=ERROR source=sched.go:455 msg="error loading llama server"
- source: https://github.com/intel/ipex-llm/issues/13048
  finding: runtime-lib-clash
  log: |2
    OSError: [WinError 127] 找不到指定的程序。 Error loading "C:\envs\llm\Lib\site-packages\intel_extension_for_pytorch\bin\intel-ext-pt-gpu.dll" or one of its dependencies.
- source: https://github.com/intel/ipex-llm/issues/13250
  finding: none
  log: |2
    OSError: [WinError 126] The specified module could not be found. Error loading "C:\envs\llm\Lib\site-packages\torch\lib\backend_with_compiler.dll" or one of its dependencies.
- source: https://github.com/intel/llm-scaler/issues/595
  finding: device-lost
  log: |2
    local  | (Worker_TP1 pid=340) ERROR 08-08 21:10:02 [multiproc_executor.py:962]   File "/opt/env/vllm/v1/worker/gpu_worker.py", line 392, in determine_available_memory
    local  | (Worker_TP1 pid=340) ERROR 08-08 21:10:02 [multiproc_executor.py:962] RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/intel/llvm/issues/12387
  finding: bad-selector
  log: |2
    Warning: ONEAPI_DEVICE_SELECTOR environment variable is set to *:xpu.
    SYCL Exception encountered: error parsing device number: xpu
- source: https://github.com/intel/torch-xpu-ops/issues/1536
  finding: none
  log: |2
    2025:04:02-08:11:40:(9976) |CCL_ERROR| allgather_entry.hpp:70 update: ALLGATHER entry failed. atl_status: FAILURE
    SIGABRT(6), PID: 9976, Thread 9976:
    frame #2: ccl_request::is_completed() const + 0xb (0x7f01ff84e70b in /opt/intel/oneapi/2025.0/lib/libccl.so.1)
- source: https://github.com/intel/torch-xpu-ops/issues/3376
  finding: none
  log: |2
      File "/srv/pytorch/test/distributed/test_c10d_xccl.py", line 5390, in _verify_trace
    AttributeError: module 'torch.xpu' has no attribute 'xccl'
- source: https://github.com/lemonade-sdk/vllm-rocm/issues/5
  finding: true-oom
  log: |2
    2026-06-08 12:01:52.982 [Error] (Process) (EngineCore pid=2521) ERROR 06-08 12:01:52 [core.py:1136] ValueError: To serve at least one request with the models's max seq len (131072), (4.11 GiB KV cache is needed, which is larger than the available KV cache memory (4.0 GiB).
- source: https://github.com/verl-project/verl/issues/3840
  finding: none
  log: |2
    (WorkerDict pid=5120)   File "/srv/verl/workers/rollout/vllm_rollout/vllm_rollout_spmd.py", line 470, in update_weights
    (WorkerDict pid=5120)   File "/opt/env/vllm/model_executor/models/qwen3_vl_moe.py", line 120, in load_weights
    (WorkerDict pid=5120) AttributeError: 'Parameter' object has no attribute 'weight_loader'
- source: https://github.com/verl-project/verl/issues/413
  finding: none
  log: |2
      File "/srv/verl/workers/fsdp_workers.py", line 467, in generate_sequences
        with self.rollout_sharding_manager:
      File "/srv/verl/workers/sharding_manager/fsdp_vllm.py", line 87, in __enter__
    NotImplementedError: load_format hf not implemented
- source: https://github.com/vllm-project/vllm/issues/5477
  finding: none
  log: |2
    (LLMRayActor pid=6812) box:6812:7158 [0] transport/p2p.cc:272 NCCL WARN Cuda failure 'invalid argument'
    (LLMRayActor pid=6812) box:6812:7158 [0] NCCL INFO transport/p2p.cc:327 -> 1
    (LLMRayActor pid=6812) ERROR 06-12 11:04:49 worker_base.py:148] Error executing method update_weight. This might cause deadlock in distributed execution.
