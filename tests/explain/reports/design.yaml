- source: https://github.com/GAIR-NLP/ToRL/issues/8
  finding: none
  log: |2
      File "/srv/verl/trainer/ppo/ray_trainer.py", line 1045, in fit
        actor_output = self.actor_rollout_wg.update_actor(batch)
    KeyError: 'key "tool_output_masks" not found in TensorDict with keys [\'advantages\', \'input_ids\']'
- source: https://github.com/Nuullll/ipex-sd-docker-for-arc-gpu/issues/8
  finding: true-oom
  log: |2
    100%|██████████| 20/20 [00:04<00:00,  4.61it/s]
    RuntimeError: DPCPP out of memory. Tried to allocate 518.00 MiB (GPU
    Time taken: 0.48s
- source: https://github.com/PufferAI/PufferLib/issues/213
  finding: runtime-lib-clash
  log: |2
      File "/usr/local/lib/python3.12/dist-packages/torch/__init__.py", line 409, in <module>
        from torch._C import *  # noqa: F403
    ImportError: /opt/intel/compiler/2025.1/lib/libur_loader.so.0: version `LIBUR_LOADER_0.10' not found (required by /usr/local/lib/libsycl.so.8)
- source: https://github.com/TIGER-AI-Lab/verl-tool/issues/125
  finding: sync-name-mismatch
  log: |2
    ray.exceptions.RayTaskError(KeyError): ray::WorkerDict.actor_rollout_generate_sequences() (pid=771)
      File "/srv/verl/workers/sharding_manager/fsdp_vllm.py", line 334, in update_params
      File "/opt/env/site-packages/vllm/model_executor/models/qwen2.py", line 391, in load_weights
        param = params_dict[name]
    KeyError: 'layers.0.self_attn.qkv_proj.base_layer.weight'
- source: https://github.com/edenaion/EZ-CorridorKey/issues/24
  finding: true-oom
  log: |2
    11:02:40 [ERROR  ] backend.job_queue: Job failed: Unexpected error: CUDA out of memory. Tried to allocate 2.25 GiB. GPU 0 has a total capacity of 6.00 GiB of which 0 bytes is free.
- source: https://github.com/huggingface/trl/issues/2877
  finding: none
  log: |2
     46%|████▋     | 464/1000 [7:40:02<13:10:09, 88.45s/it]
    [rank0]:   File "/srv/job/trl/trainer/grpo_trainer.py", line 490, in _move_model_to_vllm
    [rank0]:     with unwrap_model_for_generation(
    [rank0]:   File "/usr/lib/python3.11/contextlib.py", line 144, in __exit__
    [rank0]:   File "/opt/env/site-packages/deepspeed/runtime/zero/partition_parameters.py", line 1120, in free_param
    [rank0]:     assert not param.ds_active_sub_modules, param.ds_summary()
    [rank0]: AssertionError: {'id': 0, 'status': 'AVAILABLE', 'numel': 233373696, 'shape': (151936, 1536)}
- source: https://github.com/intel/compute-runtime/issues/861
  finding: driver-crash
  log: |2
    $ clinfo
    Abort was called at 15 line in file:
    ../../neo/shared/source/gmm_helper/resource_info.cpp
    Aborted (core dumped)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/303
  finding: no-fp64
  log: |2
    error: Double type is not supported on this platform.
    in kernel: 'typeinfo name for void at::AtenIpexTypeXPU::launch_unrolled_kernel<4>'
    error: backend compiler failed build.
- source: https://github.com/intel/intel-extension-for-pytorch/issues/417
  finding: runtime-lib-clash
  log: |2
    ╭──────────────────── Traceback (most recent call last) ────────────────────╮
    │ /opt/env/site-packages/intel_extension_for_pytorch/__init__.py:93 in <module> │
    │ ❱  93 from .utils._proxy_module import *                                  │
    ╰───────────────────────────────────────────────────────────────────────────╯
    ImportError: libmkl_sycl.so.3: cannot open shared object file: No such file or directory
- source: https://github.com/intel/intel-extension-for-pytorch/issues/780
  finding: device-lost
  log: |2
      File "D:\env\Lib\site-packages\intel_extension_for_pytorch\xpu\memory.py", line 22, in empty_cache
    RuntimeError: Native API failed. Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/863
  finding: single-alloc-limit
  log: |2
    Device Name: Intel(R) Arc(TM) A770 Graphics
    trying 3.9 GB ... ok
    trying 4.0 GB ...
    Error message: XPU out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total capacity of 15.11 GiB. Of the allocated memory 0 bytes is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/1084
  finding: no-fp64
  log: |2
    2024-05-08T11:02:31.5510021Z FAILED test_cast_matmul.py::test_cast_matmul[float32-float64-float16] - RuntimeError: FP64 data type is unsupported on current platform.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/2393
  finding: runtime-lib-clash
  log: |2
    Traceback (most recent call last):
      File "/opt/envs/intel-xpu/lib/python3.10/site-packages/torch/__init__.py", line 300, in _load_global_deps
        ctypes.CDLL(global_deps_lib_path, mode=ctypes.RTLD_GLOBAL)
    OSError: libmkl_intel_lp64.so.2: cannot open shared object file: No such file or directory
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/3175
  finding: triton-toolchain
  log: |2
    ERROR collecting language/test_standard.py
    ..\.venv\lib\site-packages\triton\_internal_testing.py:153: in supports_tma
        if not is_cuda():
    E   RuntimeError: Failed to find C++ compiler. Please specify via CXX environment variable.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/4707
  finding: triton-toolchain
  log: |2
    Traceback (most recent call last):
      File "D:\envs\q\lib\site-packages\triton\runtime\build.py", line 50, in _build
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    RuntimeError: Failed to find C compiler. Please specify via CC environment variable.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/4773
  finding: triton-toolchain
  log: |2
    In file included from C:\Temp\tmpq81\main.cpp:23:
    C:\envs\gpu\Lib\site-packages\triton\backends\intel\include\sycl_functions.h:12:10: fatal error: 'level_zero/ze_api.h' file not found
    1 error generated.
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/6056
  finding: none
  log: |2
      File "/srv/vllm/platforms/xpu.py", line 11, in <module>
        import vllm_xpu_kernels._C  # noqa
    ModuleNotFoundError: No module named 'vllm_xpu_kernels._C'
- source: https://github.com/intel/ipex-llm/issues/12081
  finding: ccl-ipc-exchange
  log: |2
    (WrapperWithLoadBit pid=4410) 2024:09:02-08:01:12:( 4410) |CCL_ERROR| exchange_utils.cpp:202 sendmsg_fd: condition !check_msg_retval("sendmsg", send_bytes, iov, msg, sizeof(u.cntr_buf), sock, fd) failed
    (WrapperWithLoadBit pid=4410)  errno: Broken pipe
    (WrapperWithLoadBit pid=4410) ERROR 09-02 08:01:12 worker_base.py:386] Error executing method init_device. This might cause deadlock in distributed execution.
- source: https://github.com/intel/llm-scaler/issues/348
  finding: out-of-resources
  log: |2
    2026-04-15T09:10:02.263777850Z (EngineCore_DP0 pid=568)                       ^^^^^^^^^^^^
    2026-04-15T09:10:02.263781156Z (EngineCore_DP0 pid=568) RuntimeError: level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)
    2026-04-15T09:10:04.202620145Z (APIServer pid=426) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}
- source: https://github.com/intel/llm-scaler/issues/633
  finding: ccl-ipc-exchange
  log: |2
    (Worker_PP0 pid=402) INFO 08-20 17:02:11 [parallel_state.py:1402] world_size=2 rank=0 local_rank=0 backend=xccl
    2026:08:20-17:02:13:  402:[0] |CCL_ERROR| ze_handle_manager.cpp:42 mem_to_ipc_handle: condition device_fd != ccl::utils::invalid_fd failed
    (Worker_PP0 pid=402) ERROR 08-20 17:02:13 [multiproc_executor.py:870] RuntimeError: oneCCL: ze_handle_manager.cpp:42 mem_to_ipc_handle: EXCEPTION: device_fd is invalid value
- source: https://github.com/intel/torch-ccl/issues/54
  finding: none
  log: |2
    2023:11:20-10:05:01:(  981) |CCL_WARN| did not find MPI-launcher specific variables, switch to ATL/OFI, to force enable ATL/MPI set CCL_ATL_TRANSPORT=mpi
    2023:11:20-10:05:01:(  981) |CCL_ERROR| base_thread.cpp:36 start: error while creating worker thread #0 pthread_create returns 22
    RuntimeError: oneCCL: exec.cpp:134 start_workers: EXCEPTION: failed to start worker # 0
- source: https://github.com/intel/torch-xpu-ops/issues/2657
  finding: none
  log: |2
    xpu  eval  AlbertForMaskedLM
    Traceback (most recent call last):
      File "/srv/bench/common.py", line 2210, in check_accuracy
        result = self.run_n_iterations(model, inputs)
    RuntimeError: level_zero backend failed with error: 45 (UR_RESULT_ERROR_INVALID_ARGUMENT)
- source: https://github.com/intel/torch-xpu-ops/issues/5292
  finding: none
  log: |2
    [gw2] linux -- Python 3.10.21 /ci/torch-xpu-ops/.venv/bin/python
    Traceback (most recent call last):
      File "/ci/torch-xpu-ops/.venv/lib/python3.10/site-packages/torch/_ops.py", line 1587, in load_library
        ctypes.CDLL(path)
    OSError: /ci/torch-xpu-ops/.venv/lib/python3.10/site-packages/torch/build/lib/libtorchbind_test.so: cannot open shared object file: No such file or directory
- source: https://github.com/libxsmm/AI-bench/issues/113
  finding: runtime-lib-clash
  log: |2
    running compiled target on xpu
    Traceback (most recent call last):
      File "/usr/lib/python3.12/ctypes/__init__.py", line 379, in __init__
        self._handle = _dlopen(self._name, mode)
    OSError: libsycl.so.8: cannot open shared object file: No such file or directory
- source: https://github.com/mattcurf/ollama-intel-gpu/issues/17
  finding: out-of-resources
  log: |2
    found 2 SYCL devices:
    | 0| [level_zero:gpu:0]|             Intel Arc A310 LP Graphics|    1.6|     96|    1024|   32|  4032M|
    | 1| [level_zero:gpu:1]|                 Intel Iris Xe Graphics|    1.6|     96|     512|   32| 94436M|
    Native API failed. Native API returns: -6 (PI_ERROR_OUT_OF_HOST_MEMORY) -6 (PI_ERROR_OUT_OF_HOST_MEMORY)
- source: https://github.com/open-edge-platform/geti/issues/5387
  finding: no-device
  log: |2
    tune-1  | /app/.venv/lib/python3.13/site-packages/torch/xpu/__init__.py:62: UserWarning: XPU device count is zero! (Triggered internally at /pytorch/c10/xpu/XPUFunctions.cpp:113.)
    tune-1  |   return torch._C._xpu_getDeviceCount()
- source: https://github.com/pytorch/pytorch/issues/143914
  finding: none
  log: |2
    File c:\envs\llm\Lib\site-packages\torch\nn\modules\linear.py:125, in Linear.forward(self, input)
    --> 125     return F.linear(input, self.weight, self.bias)
    RuntimeError: could not create an engine
- source: https://github.com/pytorch/pytorch/issues/151898
  finding: none
  log: |2
      File "F:\envs\nightly\lib\site-packages\triton\compiler\compiler.py", line 422, in _init_handles
        self.module, self.function, self.n_regs, self.n_spills = driver.active.utils.load_binary(
    RuntimeError: Triton Error [ZE]: 0x78000011
- source: https://github.com/pytorch/pytorch/issues/190972
  finding: device-lost
  log: |2
    Requested to load CLIPVisionModelProjection
    !!! Exception during processing !!! level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
    Traceback (most recent call last):
      File "D:\apps\ui\model_management.py", line 612, in load
        torch.xpu.synchronize()
    RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/pytorch/pytorch/issues/194487
  finding: none
  log: |2
    /opt/env/site-packages/torch/xpu/__init__.py:251: UserWarning: Can't initialize Level Zero Sysman
      return _enum_zes_device_infos(visible_mask)
    PyTorch version: 2.14.0.dev20260811+xpu
    Is XPU available: True
- source: https://github.com/sgl-project/sglang/issues/1509
  finding: p2p-unavailable
  log: |2
    [09:12:40 TP0] Init nccl begin.
    [09:12:40 TP1] Init nccl begin.
    Failed: Cuda error /build/csrc/custom_all_reduce.cuh:307 'peer access is not supported between these two devices'
- source: https://github.com/strongtz/i915-sriov-dkms/issues/288
  finding: device-lost
  log: |2
    [Sat Apr 19 20:10:03 2025] i915 0000:00:02.0: [drm] *ERROR* GT0: GUC: TLB invalidation response timed out for seqno 309
    [Sat Apr 19 20:10:05 2025] i915 0000:00:02.0: [drm] *ERROR* GT0: GUC: TLB invalidation response timed out for seqno 310
- source: https://github.com/vllm-project/vllm/issues/12682
  finding: none
  log: |2
    INFO 02-03 09:30:10 model_runner.py:1111] Starting to load model /models/small-24b-bnb-4bit...
    Traceback (most recent call last):
      File "/opt/env/site-packages/vllm/engine/llm_engine.py", line 271, in __init__
      File "/opt/env/site-packages/vllm/worker/worker.py", line 182, in load_model
      File "/opt/env/site-packages/vllm/model_executor/layers/linear.py", line 1087, in weight_loader
        assert param_data.shape == loaded_weight.shape
    AssertionError
- source: https://github.com/vllm-project/vllm/issues/15124
  finding: sync-shape-mismatch
  log: |2
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/env/site-packages/trl/trainer/grpo_trainer.py", line 538, in _prepare_inputs
    [rank0]:     self._move_model_to_vllm()
    [rank0]:   File "/opt/env/site-packages/vllm/model_executor/models/utils.py", line 154, in _load_param
    [rank0]:     weight_loader(param, weight_data)
    [rank0]:   File "/opt/env/site-packages/vllm/model_executor/layers/vocab_parallel_embedding.py", line 386, in weight_loader
    [rank0]:     assert loaded_weight.shape[output_dim] == self.org_vocab_size
    [rank0]:            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
    [rank0]: AssertionError
- source: https://github.com/vllm-project/vllm/issues/20743
  finding: igpu-selected
  log: |2
    ERROR 07-09 05:01:10 [core.py:586]   File "/opt/vllm/v1/worker/xpu_worker.py", line 84, in determine_available_memory
    ERROR 07-09 05:01:10 [core.py:586] RuntimeError: The device (Intel(R) Graphics [0x7d51]) doesn't support querying the available free memory. You can file an issue to help us prioritize its implementation.
- source: https://github.com/vllm-project/vllm/issues/55425
  finding: device-lost
  log: |2
    xe 0000:0b:00.0: [drm] Tile0: GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2, state=0x3
    xe 0000:0b:00.0: [drm] Tile0: GT0: Timedout job: seqno=512, lrc_seqno=512, guc_id=2, flags=0x20 in python3 [900]
