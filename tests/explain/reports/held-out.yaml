- source: https://github.com/huggingface/trl/issues/3925
  finding: none
  log: |2
    INFO:     127.0.0.1:41088 - "POST /init_communicator/ HTTP/1.1" 200 OK
    [rank1]:[W818 07:12:01.175090290 socket.cpp:204] [c10d] The hostname of the client socket cannot be retrieved. err=-3
    (VllmWorker rank=3 pid=710) ERROR 08-18 07:12:01 [pynccl_wrapper.py:229] Failed to load NCCL library from /srv/nccl/lib/libnccl.so.2.21.5. It is expected if you are not running on NVIDIA/AMD GPUs.
- source: https://github.com/intel/compute-runtime/issues/984
  finding: single-alloc-limit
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
