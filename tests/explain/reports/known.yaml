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
  finding: ccl-worker-affinity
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
- source: https://github.com/huggingface/trl/issues/3925
  finding: none
  log: |2
    INFO:     127.0.0.1:41088 - "POST /init_communicator/ HTTP/1.1" 200 OK
    [rank1]:[W818 07:12:01.175090290 socket.cpp:204] [c10d] The hostname of the client socket cannot be retrieved. err=-3
    (VllmWorker rank=3 pid=710) ERROR 08-18 07:12:01 [pynccl_wrapper.py:229] Failed to load NCCL library from /srv/nccl/lib/libnccl.so.2.21.5. It is expected if you are not running on NVIDIA/AMD GPUs.
- source: https://github.com/intel/compute-runtime/issues/984
  finding: single-alloc-limit
  gets: []
  log: |2
    using device SYCL0 (Intel(R) Arc(TM) Pro B65 Graphics) - 31744 MiB free
    [SYCL-L0] zeMemAllocDevice size=21583194624 bytes (20.10 GiB), result=0x70000003, ptr=(nil)
    alloc_tensor_range: failed to allocate SYCL0 buffer of size 21583194624
- source: https://github.com/intel/intel-extension-for-pytorch/issues/359
  finding: out-of-resources
  log: |2
    Traceback (most recent call last):
      File "repro.py", line 12, in <module>
        y = net(x)
    RuntimeError: Native API failed. Native API returns: -5 (PI_ERROR_OUT_OF_RESOURCES) -5 (PI_ERROR_OUT_OF_RESOURCES)
- source: https://github.com/intel/intel-extension-for-pytorch/issues/561
  finding: runtime-lib-clash
  log: |2
    Traceback (most recent call last):
      File "/opt/env/site-packages/intel_extension_for_pytorch/utils/_proxy_module.py", line 2, in <module>
        import intel_extension_for_pytorch._C
    ImportError: /opt/intel/oneapi/mkl/2024.0/lib/libmkl_gnu_thread.so.2: undefined symbol: mkl_blas_xgemm_f16f16f32_pack
- source: https://github.com/intel/ipex-llm/issues/12122
  finding: no-device
  log: |2
    [   21.101200] i915 0000:0d:00.0: [drm] BAR2 resized to 16384M
    [   21.140614] i915 0000:0d:00.0: [drm] GT0: GUC: load failed: status = 0x40000056, time = 0ms, freq = 2400MHz, ret = 0
    [   21.140684] i915 0000:0d:00.0: [drm] *ERROR* GT0: GuC initialization failed -ENOEXEC
- source: https://github.com/intel/llm-scaler/issues/154
  finding: none
  log: |2
    llm-1  | INFO:     127.0.0.1:40802 - "GET /health HTTP/1.1" 200 OK
    llm-1  | ERROR 11-07 10:00:29 [multiproc_executor.py:135] Worker proc VllmWorker-3 died unexpectedly, shutting down executor.
    llm-1  | ERROR 11-07 10:00:30 [core.py:502] EngineCore encountered a fatal error.
    llm-1  | ERROR 11-07 10:00:30 [core.py:502] RuntimeError: Executor failed.
- source: https://github.com/intel/llvm/issues/12880
  finding: no-fp64
  log: |2
    Running on Intel(R) Arc(TM) A770 Graphics
    terminate called after throwing an instance of 'sycl::_V1::exception'
      what():  Required aspect fp64 is not supported on the device
    Aborted (core dumped)
- source: https://github.com/intel/torch-ccl/issues/33
  finding: no-xpu-backend
  log: |2
    [0] Traceback (most recent call last):
    [0]   File "ddp_demo.py", line 28, in <module>
    [0]     model = DDP(model)
    [0] RuntimeError: broadcast isn't implemented on backend [xpu].
- source: https://github.com/intel/torch-xpu-ops/issues/1328
  finding: no-xpu-backend
  log: |2
    [rank0]:   File "/opt/env/site-packages/torch/distributed/distributed_c10d.py", line 3798, in all_gather_into_tensor
    [rank0]:     work = group._allgather_base(output_tensor, input_tensor, opts)
    [rank0]: RuntimeError: No backend type associated with device type xpu
      0%|          | 0/26001 [00:00<?, ?it/s]
- source: https://github.com/intel/torch-xpu-ops/issues/1848
  finding: none
  log: |2
      File "/opt/env/site-packages/torch/distributed/checkpoint/state_dict_saver.py", line 310, in async_save
    RuntimeError: No backend type associated with device type cpu
- source: https://github.com/intel/torch-xpu-ops/issues/1956
  finding: device-lost
  log: |2
      3%|▎         | 4/120 [01:10<33:50, 17.50s/it]
    Segmentation fault from GPU at 0xff00ffffffe00000, ctx_id: 1 (CCS) type: 0 (NotPresent), level: 1 (PDE), access: 0 (Read), banned: 1, aborting.
    Abort was called at 288 line in file:
    ./shared/source/os_interface/linux/drm_neo.cpp
    Aborted (core dumped)
- source: https://github.com/llm-d/llm-d/issues/2270
  finding: ccl-transport-init
  log: |2
    [pod/decode-7c9/vllm] 2026:08:12-06:30:02:  311 |CCL_ERROR| atl_ofi_helper.cpp:1118 atl_ofi_get_prov_list: fi_getinfo error: ret -61, providers 0
    [pod/decode-7c9/vllm] RuntimeError: oneCCL: atl_ofi_comm.cpp:232 init_transport: EXCEPTION: failed to initialize ATL
- source: https://github.com/pmodels/mpich/issues/6612
  finding: none
  log: |2
    provider: tcp, score = 4, pref = 0, FI_SOCKADDR_IN [16] 10.1.0.7
    Abort(740939663): Fatal error in internal_Init: Other MPI error, error stack:
    MPIDI_OFI_find_provider(84):
    find_provider(170).........: OFI fi_getinfo() failure
- source: https://github.com/thesofproject/linux/issues/5196
  finding: no-device
  log: |2
    [    4.902025] kernel: xe 0000:00:02.0: [drm] *ERROR* GT0: Unsupported GuC v70.20.0! v70.29.2 or newer is required
    [    4.902046] kernel: xe 0000:00:02.0: [drm] *ERROR* GT0: GuC init failed with -EINVAL
    [    4.902064] kernel: xe 0000:00:02.0: probe with driver xe failed with error -22
- source: https://github.com/uxlfoundation/oneCCL/issues/106
  finding: ccl-transport-init
  log: |2
    $ CCL_ATL_TRANSPORT=ofi FI_PROVIDER=shm mpirun -n 2 ./benchmark
    Abort(2138767) on node 0 (rank 0 in comm 0): Fatal error in PMPI_Init: Unknown error class, error stack:
    MPIDI_OFI_mpi_init_hook(1584):
    find_provider(2819)..........: OFI fi_getinfo() failed (ofi_init.c:2819:find_provider:No data available)
- source: https://github.com/verl-project/verl/issues/834
  finding: none
  log: |2
    Loading safetensors checkpoint shards:   0% Completed | 0/4 [00:00<?, ?it/s]
    [rank0]:   File "/srv/verl/scripts/eval_merged.py", line 14, in <module>
    [rank0]:     llm = LLM(model=path)
    [rank0]:   File "/opt/env/site-packages/vllm/model_executor/model_loader/loader.py", line 409, in load_model
    [rank0]:   File "/opt/env/site-packages/vllm/model_executor/model_loader/weight_utils.py", line 521, in default_weight_loader
    [rank0]: AssertionError: Attempted to load weight (torch.Size([3600])) into parameter (torch.Size([3584]))
- source: https://github.com/vllm-project/vllm/issues/50135
  finding: true-oom
  log: |2
    (EngineCore pid=212) ERROR 07-27 13:00:41 [core.py:1231] ValueError: Free memory on device xpu:0 (0.22/30.3 GiB) on startup is less than desired GPU memory utilization (0.7, 21.21 GiB). Decrease GPU memory utilization or reduce GPU memory used by other processes.
- source: https://github.com/vllm-project/vllm/issues/53990
  finding: false-zero-free
  log: |2
    (Worker_TP1 pid=95) ERROR 08-26 19:44:03 [multiproc_executor.py:901] ValueError: Free memory on device xpu:1 (0.0/30.3 GiB) on startup is less than desired GPU memory utilization (0.92, 27.88 GiB).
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
  gets: []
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
  gets: []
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
  gets: []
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
- source: https://github.com/vllm-project/vllm/issues/14747
  finding: ccl-ipc-exchange
  log: |2
      File "/opt/env/vllm/worker/xpu_worker.py", line 180, in init_worker_distributed_environment
    RuntimeError: oneCCL: ze_fd_manager.cpp:214 fill_device_fds: EXCEPTION: open failed: fd: -1, errno: No such file or directory
- source: https://github.com/vllm-project/vllm/issues/52386
  finding: ccl-transport-init
  log: |2
    (EngineCore pid=212) ERROR 08-14 10:02:11 [core.py:1100]   File "/opt/env/vllm/v1/worker/xpu_worker.py", line 98, in init_device
    (EngineCore pid=212) ERROR 08-14 10:02:11 [core.py:1100] RuntimeError: oneCCL: atl_ofi_comm.cpp:232 init_transport: EXCEPTION: failed to initialize ATL
- source: https://github.com/unslothai/unsloth/issues/3533
  finding: none
  log: |2
      File "/opt/env/unsloth_zoo/temporary_patches/gpt_oss.py", line 540, in <module>
    RuntimeError: The device (Intel(R) Arc(TM) B580 Graphics) doesn't support querying the available free memory.
- source: https://github.com/modelscope/ms-swift/issues/6960
  finding: none
  log: |2
    box:7718:7718 [0] NCCL INFO enqueue.cc:2432 -> 1
      File "/srv/swift/llm/argument/rlhf_args.py", line 248, in __post_init__
        self._init_rollout()
    RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)
- source: https://github.com/msr-fiddle/pipedream/issues/28
  finding: shm-too-small
  log: |2
    Epoch 0: 512.204 seconds
    ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).
    RuntimeError: DataLoader worker (pid 88) is killed by signal: Bus error.
- source: https://github.com/pytorch/pytorch/issues/2244
  finding: shm-too-small
  gets: []
  log: |2
    >>> net.share_memory()
    Bus error (core dumped)
- source: https://github.com/Comfy-Org/ComfyUI/issues/11032
  finding: none
  log: |2
    - **Node Type:** KSampler
    - **Exception Message:** RuntimeError: level_zero backend failed with error: 45 (UR_RESULT_ERROR_INVALID_ARGUMENT)
- source: https://github.com/vllm-project/vllm/issues/27138
  finding: none
  log: |2
    (Worker_TP0 pid=731) ERROR 10-18 07:41:02 [multiproc_executor.py:628] WorkerProc failed to start.
    (Worker_TP0 pid=731) ERROR 10-18 07:41:02 [multiproc_executor.py:628]     self.worker.load_model()
    (Worker_TP0 pid=731) ERROR 10-18 07:41:02 [multiproc_executor.py:628]   File "/opt/env/vllm/model_executor/models/glm4_1v.py", line 830, in load_weights
    (Worker_TP0 pid=731) ERROR 10-18 07:41:02 [multiproc_executor.py:628] KeyError: 'blocks.0.attn.qkv.weight'
- source: https://github.com/vllm-project/vllm/issues/16450
  finding: none
  log: |2
    (RayWorkerWrapper pid=4410, ip=10.0.0.7) ERROR 04-11 08:16:40 [worker_base.py:620] Error executing method 'load_model'. This might cause deadlock in distributed execution. [repeated 7x across cluster]
    (RayWorkerWrapper pid=4410, ip=10.0.0.7) ERROR 04-11 08:16:40 [worker_base.py:620]     param = params_dict[name] [repeated 7x across cluster]
    (RayWorkerWrapper pid=4410, ip=10.0.0.7) ERROR 04-11 08:16:40 [worker_base.py:620] KeyError: 'layers.61.mlp.experts.w2_weight' [repeated 7x across cluster]
- source: https://github.com/pytorch/pytorch/issues/156303
  finding: triton-toolchain
  log: |2
      File "C:\env\Lib\site-packages\triton\backends\intel\driver.py", line 72, in find_sycl
        assert len(sycl_dirs) != 0
    torch._inductor.exc.InductorError: AssertionError:
- source: https://github.com/pytorch/pytorch/issues/135867
  finding: runtime-lib-clash
  log: |2
      File "/opt/env/torch/__init__.py", line 367, in <module>
        from torch._C import *  # noqa: F403
    ImportError: libsycl-preview.so.7: cannot open shared object file: No such file or directory
- source: https://github.com/Comfy-Org/ComfyUI/issues/9128
  finding: single-alloc-limit
  log: |2
      File "/srv/comfy/ldm/flux/model.py", line 242, in forward
    torch.OutOfMemoryError: XPU out of memory. Tried to allocate 4.50 GiB. GPU 0 has a total capacity of 58.02 GiB. Of the allocated memory 12.40 GiB is allocated by PyTorch, and 310.00 MiB is reserved by PyTorch but unallocated.
