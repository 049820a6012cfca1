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
