- source: https://github.com/intel/compute-runtime/issues/944
  finding: device-lost
  log: |2
    (APIServer pid=40) INFO:     127.0.0.1:40112 - "POST /v1/completions HTTP/1.1" 200 OK
    (EngineCore pid=88) ERROR 08-24 10:17:02 [core.py:1231] RuntimeError: level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
    xe 0000:03:00.0: [drm] Tile0: GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2
- source: https://github.com/huggingface/trl/issues/3885
  finding: none
  errors: ["vllm_mode must be"]
  layers: ["trl"]
  log: |2
    [rank1]: Traceback (most recent call last):
    [rank1]:   File "/srv/job/grpo.py", line 31, in <module>
    [rank1]:   File "/opt/env/lib/python3.11/site-packages/trl/trainer/grpo_trainer.py", line 790, in __init__
    [rank1]:     raise ValueError(f"vllm_mode must be either 'server' or 'colocate', got '{self.vllm_mode}'.")
    [rank1]: ValueError: vllm_mode must be either 'server' or 'colocate', got 'server'.
- source: https://github.com/huggingface/trl/issues/3622
  finding: none
  errors: ["Connection aborted"]
  layers: ["network", "requests"]
  log: |2
    {'loss': 0.02, 'reward': 0.41, 'epoch': 0.2}
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/env/lib/python3.11/site-packages/trl/trainer/grpo_trainer.py", line 905, in _move_model_to_vllm
    [rank0]:   File "/opt/env/lib/python3.11/site-packages/trl/extras/vllm_client.py", line 270, in update_named_param
    [rank0]:   File "/opt/env/lib/python3.11/site-packages/requests/adapters.py", line 682, in send
    [rank0]:     raise ConnectionError(err, request=request)
    [rank0]: requests.exceptions.ConnectionError: ('Connection aborted.', RemoteDisconnected('Remote end closed connection without response'))
- source: https://github.com/THUDM/slime/issues/1514
  finding: none
  errors: ["KeyError"]
  layers: ["SGLang"]
  log: |2
    (SGLangEngine pid=7202, ip=10.0.0.6) [2026-01-29 06:53:40] INFO:     10.0.0.5:4110 - "POST /update_weights_from_tensor HTTP/1.1" 200 OK
    (SGLangEngine pid=7202, ip=10.0.0.6)   File "/srv/sglang/python/sglang/srt/entrypoints/openai/serving_chat.py", line 851, in _build_chat_response
    (SGLangEngine pid=7202, ip=10.0.0.6)     metadata={"weight_version": ret[0]["meta_info"]["weight_version"]},
    (SGLangEngine pid=7202, ip=10.0.0.6)                                 ~~~~~~~~~~~~~~~~~~~^^^^^^^^^^^^^^^^^^
    (SGLangEngine pid=7202, ip=10.0.0.6) KeyError: 'weight_version'
    (SGLangEngine pid=7202, ip=10.0.0.6) [2026-01-29 06:53:43] Error in request: 'weight_version'
- source: https://github.com/sgl-project/sglang/issues/26032
  finding: sync-shape-mismatch
  log: |2
    (SGLangEngine pid=1493) [2026-05-21 16:07:40] INFO:     10.0.0.2:41182 - "POST /update_weights_from_distributed HTTP/1.1" 200 OK
    [slime-pp_0] Update weights: 8it [00:01,  5.46it/s]
    (SGLangEngine pid=1493) [2026-05-21 16:07:41 DP6 TP6] Failed to update parameter online: start out of range (expected to be in range of [-96, 96], but got 192). The full weights of the ModelRunner are partially updated. Please discard the whole weights.
- source: https://github.com/uxlfoundation/oneCCL/issues/215
  finding: device-lost
  log: |2
    2026:07:30-09:00:02: 611:[0] |CCL_WARN| topology recognition shows PCIe connection between devices.
    [rank1]:   File "/srv/job/reduce.py", line 14, in <module>
    [rank1]:     torch.xpu.synchronize()
    [rank1]: RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/intel/llm-scaler/issues/616
  finding: true-oom
  log: |2
    (EngineCore pid=548) INFO 08-17 06:40:57 [gpu_worker.py:462] Available KV cache memory: -0.83 GiB
    (EngineCore pid=548) ERROR 08-17 06:40:57 [core.py:1141] EngineCore failed to start.
    (EngineCore pid=548)   File "/opt/env/lib/python3.12/site-packages/vllm/v1/core/kv_cache_utils.py", line 696, in _check_enough_kv_cache_memory
    (EngineCore pid=548) ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization` when initializing the engine.
- source: https://github.com/intel/llm-scaler/issues/382
  finding: out-of-resources
  log: |2
    RuntimeError: level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)
    [level_zero:gpu][level_zero:0] Intel(R) oneAPI Unified Runtime over Level-Zero V2, Intel(R) Graphics [0xe223] 20.2.0 [1.14.37435+12]
    [level_zero:gpu][level_zero:1] Intel(R) oneAPI Unified Runtime over Level-Zero V2, Intel(R) Graphics [0xe223] 20.2.0 [1.14.37435+12]
                   total        used        free      shared  buff/cache   available
    Mem:            91Gi       2.8Gi        55Gi       4.7Mi        34Gi        89Gi
    Swap:           63Gi        42Mi        63Gi
- source: https://github.com/intel/intel-extension-for-pytorch/issues/552
  finding: none
  errors: ["does not have a device"]
  layers: ["torch"]
  log: |2
    Steps:   0%|          | 0/400 [00:00<?, ?it/s]Traceback (most recent call last):
      File "D:\job\train_lora.py", line 880, in main
        accelerator.backward(loss)
      File "D:\env\lib\site-packages\torch\autograd\__init__.py", line 251, in backward
        Variable._execution_engine.run_backward(
    RuntimeError: tensor does not have a device
- source: https://github.com/vladmandic/sdnext/issues/3808
  finding: no-device
  log: |2
    │ /opt/env/lib/python3.12/site-packages/torch/xpu/__init__.py:120 in _lazy_init │
    │ ❱ 120         torch._C._xpu_init()                                            │
    ╰───────────────────────────────────────────────────────────────────────────────╯
    RuntimeError: No XPU devices are available.
- source: https://github.com/pytorch/pytorch/issues/188953
  finding: none
  errors: ["could not create an engine"]
  layers: ["oneDNN"]
  log: |2
    True
    1
    Traceback (most recent call last):
      File "/srv/job/try.py", line 8, in <module>
        z = x @ x.T
    RuntimeError: could not create an engine
- source: https://github.com/intel/torch-xpu-ops/issues/4433
  finding: none
  errors: ["negative dimension"]
  layers: ["torch"]
  log: |2
    loading model: 0it [00:00, ?it/s]W0711 14:56:34.424000 7912 site-packages\torch\utils\_pytree.py:630] Calling register_constant() on Enum subclasses is deprecated and will be an error in a future release.
    xpu  train hf_T5_large
    Traceback (most recent call last):
      File "C:\ci\benchmarks\dynamo\torchbench.py", line 488, in forward_and_backward_pass
        self.grad_scaler.scale(loss).backward()
      File "C:\env\Lib\site-packages\torch\autograd\graph.py", line 879, in _engine_run_backward
    RuntimeError: Trying to create tensor with negative dimension -32: [-32]
- source: https://github.com/pytorch/pytorch/issues/177714
  finding: true-oom
  gets: [device-lost]
  log: |2
    Attempting to force OOM...
      Allocated tensor 15: 14.00 GB total
      Allocated tensor 16: 15.00 GB total
    RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/sgl-project/sglang/issues/2468
  finding: none
  errors: ["AssertionError"]
  layers: ["SGLang"]
  log: |2
    [2024-12-13 01:45:02] INFO:     Application startup complete.
    [2024-12-13 01:45:26] INFO:     127.0.0.1:40418 - "GET / HTTP/1.1" 404 Not Found
    [2024-12-13 01:47:34] Initialization failed. warmup error: Traceback (most recent call last):
      File "/srv/sglang/python/sglang/srt/server.py", line 621, in _wait_and_warmup
        assert res.status_code == 200, f"{res=}, {res.text=}"
    AssertionError: res=<Response [502]>, res.text=''

    Killed
- source: https://github.com/OpenRLHF/OpenRLHF/pull/335
  finding: none
  errors: ["ibv_modify_qp"]
  layers: ["NCCL"]
  log: |2
    (LLMRayActor pid=1112, ip=10.0.0.7) update weight: model.embed_tokens.weight, dtype: torch.bfloat16, shape: torch.Size([128256, 8192])
    (LLMRayActor pid=1112, ip=10.0.0.7) node0:1112:13532 [0] ibvwrap.c:160 NCCL WARN Call to ibv_modify_qp failed with error Connection timed out
    (LLMRayActor pid=1112, ip=10.0.0.7) ERROR 06-30 06:10:12 worker_base.py:145] Error executing method update_weight. This might cause deadlock in distributed execution.
- source: https://github.com/verl-project/verl/issues/1986
  finding: none
  errors: ["A worker died"]
  layers: ["ray"]
  log: |2
    Training Progress: 100%|██████████| 60/60 [10:03:47<00:00, 614.03s/it]
    (raylet) A worker died or was killed while executing a task by an unexpected system error. To troubleshoot the problem, check the logs for the dead worker. Worker PID: 8702 Worker exit type: SYSTEM_ERROR Worker exit detail: Worker exits unexpectedly by a signal. SystemExit is raised (sys.exit is called). Exit code: 1. The process receives a SIGTERM.
- source: https://github.com/verl-project/verl/issues/2987
  finding: none
  errors: ["Watchdog caught"]
  layers: ["NCCL"]
  log: |2
    (WorkerDict pid=9094) [rank3]:[E808 02:11:40.118 ProcessGroupNCCL.cpp:629] [Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=812, OpType=_ALLGATHER_BASE, Timeout(ms)=600000) ran for 600041 milliseconds before timing out.
    (raylet) A worker died or was killed while executing a task by an unexpected system error. Worker exit type: SYSTEM_ERROR Worker exit detail: Worker unexpectedly exits with a connection error code 2. End of file. There are some potential root causes. (1) The process is killed by SIGKILL by OOM killer due to high memory usage. (2) ray stop --force is called. (3) The worker is crashed unexpectedly due to SIGSEGV or other unexpected errors.
- source: https://github.com/verl-project/verl/issues/2380
  finding: none
  errors: ["Check failed"]
  layers: ["ray"]
  log: |2
    Training Progress:   0%|          | 0/46 [00:00<?, ?it/s]
    (TaskRunner pid=2915) [2025-07-06 07:14:27,052 C 2915 2915] task_receiver.cc:219: Check failed: objects_valid
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/5405
  finding: none
  errors: ["backend compiler failed", "MODULE_BUILD_FAILURE"]
  layers: ["compiler", "Intel runtime", "Triton"]
  log: |2
    error: backend compiler failed build.
    Error during Intel loadBinary: ZE_RESULT_ERROR_MODULE_BUILD_FAILURE
    Traceback (most recent call last):
      File "/srv/job/train.py", line 56, in train
      File "/opt/env/lib/python3.12/site-packages/torch/_dynamo/eval_frame.py", line 414, in __call__
- source: https://github.com/vladmandic/sdnext/issues/4357
  finding: no-device
  log: |2
    ╰──────────────────────────────────────────────╯
    AssertionError: Torch not compiled with XPU enabled
- source: https://github.com/intel/torch-xpu-ops/issues/3657
  finding: none
  errors: ["Torch not compiled with CUDA"]
  layers: ["torch.compile", "torch"]
  log: |2
      File "/opt/env/lib/python3.12/site-packages/torch/_inductor/autoheuristic/autoheuristic.py", line 170, in get_device_identifier
      File "/opt/env/lib/python3.12/site-packages/torch/cuda/__init__.py", line 417, in _lazy_init
    torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised: AssertionError: Torch not compiled with CUDA enabled
- source: https://github.com/intel/intel-extension-for-pytorch/issues/364
  finding: no-device
  log: |2
    /opt/env/torchvision/io/image.py:13: UserWarning: Failed to load image Python extension:
    /opt/env/intel_extension_for_pytorch/xpu/lazy_init.py:73: UserWarning: DPCPP Device count is zero! (Triggered internally at /build/csrc/gpu/runtime/Device.cpp:120.)
      _C._initExtension()
    terminate called after throwing an instance of 'c10::Error'
      what():  dpcppSetDevice: device_id is out of range
- source: https://github.com/pytorch/pytorch/issues/145433
  finding: no-device
  log: |2
    /opt/env/lib/python3.10/site-packages/torch/xpu/__init__.py:60: UserWarning: Failed to initialize XPU devices.
      return torch._C._xpu_getDeviceCount()
- source: https://github.com/intel/torch-xpu-ops/pull/1630
  finding: ccl-op-unsupported
  log: |2
    RuntimeError: Process 0 exited with error code 10 and exception:
    RuntimeError: oneCCL: coll_param.cpp:455 validate: EXCEPTION: average operation is not supported for the scheduler path
- source: https://github.com/intel/torch-xpu-ops/issues/3753
  finding: new:collective-in-graph
  gets: []
  log: |2
      File "/ci/pytorch/test/distributed/_composable/fsdp/test_fully_shard_training.py", line 2100, in test_graph
    RuntimeError: Graph nodes cannot depend on events from outside the graph.
- source: https://github.com/intel/torch-xpu-ops/issues/1571
  finding: ccl-op-unsupported
  log: |2
      File "/opt/env/lib/python3.10/site-packages/torch/distributed/distributed_c10d.py", line 4300, in reduce_scatter_tensor
    ValueError: Cannot use ReduceOp.PREMUL_SUM with XCCL
- source: https://github.com/city96/ComfyUI-GGUF/issues/282
  finding: none
  errors: ["OUT_OF_DEVICE_MEMORY"]
  layers: ["card memory", "Intel runtime"]
  log: |2
    ignoring 'copy_' on tensor: Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
    !!! Exception during processing !!! Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
    Traceback (most recent call last):
      File "/srv/ui/comfy/model_patcher.py", line 909, in partially_load
- source: https://github.com/intel/ipex-llm/issues/11789
  finding: none
  errors: ["SIGABRT", "Aborted"]
  layers: ["native code"]
  log: |2
    *** SIGABRT received at time=1723774419 on cpu 41 ***
    PC: @     0x70131d4969fc  (unknown)  pthread_kill
    [2024-08-16 10:13:39,938 E 1915 1966] logging.cc:440: *** SIGABRT received at time=1723774419 on cpu 41 ***
    Fatal Python error: Aborted
- source: https://github.com/OpenRLHF/OpenRLHF/issues/295
  finding: none
  errors: ["is not supported for"]
  layers: ["transformers"]
  log: |2
      File "/opt/env/lib/python3.11/site-packages/deepspeed/runtime/engine.py", line 1112, in _configure_distributed_model
        self.module.to(self.device)
      File "/opt/env/lib/python3.11/site-packages/transformers/modeling_utils.py", line 2670, in to
        raise ValueError(
    ValueError: `.to` is not supported for `4-bit` or `8-bit` bitsandbytes models. Please use the model as it is.
- source: https://github.com/vllm-project/vllm/issues/1625
  finding: none
  errors: ["KeyError"]
  layers: ["weight loader"]
  log: |2
      File "/opt/env/lib/python3.9/dist-packages/vllm/worker/worker.py", line 70, in init_model
        self.model = get_model(self.model_config)
      File "/opt/env/lib/python3.9/dist-packages/vllm/model_executor/model_loader.py", line 103, in get_model
        model.load_weights(model_config.model, model_config.download_dir,
      File "/opt/env/lib/python3.9/dist-packages/vllm/model_executor/models/llama.py", line 367, in load_weights
        param = state_dict[name.replace(weight_name, "qkv_proj")]
    KeyError: 'base_model.model.model.layers.0.self_attn.qkv_proj.lora_A.weight'
- source: https://github.com/huggingface/trl/issues/2698
  finding: sync-name-mismatch
  log: |2
      File "/opt/env/lib/python3.12/site-packages/transformers/trainer.py", line 2171, in train
      File "/opt/env/lib/python3.12/site-packages/trl/trainer/grpo_trainer.py", line 380, in compute_loss
      File "/opt/env/lib/python3.12/site-packages/vllm/model_executor/models/llama.py", line 420, in load_weights
    KeyError: 'layers.0.self_attn.qkv_proj.base_layer.weight'
- source: https://github.com/vllm-project/vllm/issues/9280
  finding: new:adapter-not-servable
  gets: []
  log: |2
    ERROR 10-11 16:03:09 engine.py:157] RuntimeError('Error in model execution: Loading lora /models/adapter failed')
    ERROR 10-11 16:03:09 engine.py:157]   File "/srv/vllm/vllm/lora/worker_manager.py", line 94, in _load_adapter
    ERROR 10-11 16:03:09 engine.py:157]   File "/srv/vllm/vllm/lora/utils.py", line 113, in parse_fine_tuned_lora_name
    ERROR 10-11 16:03:09 engine.py:157] ValueError: base_model.model.lm_head.weight is unsupported LoRA weight
- source: https://github.com/vllm-project/vllm/issues/39934
  finding: sync-name-mismatch
  log: |2
      File "/srv/job/wake.py", line 13, in <module>
        llm.collective_rpc("reload_weights")
      File "vllm/model_executor/models/qwen2.py", line 496, in load_weights
        param = params_dict[name]
    KeyError: 'layers.0.mlp.gate_up_proj.weight'
- source: https://github.com/oneapi-src/level-zero/issues/93
  finding: no-device
  gets: []
  log: |2
    $ bin/zello_world
    terminate called after throwing an instance of 'std::runtime_error'
      what():  Unknown ze_result_t value: 1879179264
    Aborted (core dumped)
- source: https://github.com/intel/torch-xpu-ops/issues/3155
  finding: true-oom
  gets: [device-lost]
  log: |2
      File "/ci/torch-xpu-ops/test/regressions/test_tril.py", line 22, in test_tril
        torch.xpu.synchronize()
    RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/intel/torch-xpu-ops/issues/5432
  finding: device-lost
  log: |2
      File "/ci/torch-xpu-ops/test/regressions/test_copy.py", line 31, in test_copy_and_clone
        b_xpu.copy_(a_xpu)
    RuntimeError: level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
      File "/ci/torch-xpu-ops/test/regressions/test_copy.py", line 55, in test_copy_and_clone_float4
    RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
- source: https://github.com/verl-project/verl/issues/1684
  finding: host-ram-full
  log: |2
    ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.
    Memory on the node (IP: 10.0.0.7) where the task (name=TaskRunner.__init__, pid=358, memory used=1519.84GB) was running was 1520.01GB / 1600.00GB (0.950003), which exceeds the memory usage threshold of 0.95.
- source: https://github.com/verl-project/verl/issues/4995
  finding: host-ram-full
  log: |2
    Training Progress:  10%|█         | 116/1155 [7:54:43<67:30:48, 233.93s/it](raylet) [2026-01-20 08:13:25,391 E 2105 2105] (raylet) node_manager.cc:3099: 1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other reasons
- source: https://github.com/intel/intel-xpu-backend-for-triton/issues/3777
  finding: none
  errors: ["Triton Error"]
  layers: ["Triton"]
  log: |2
    ERROR 03-27 11:38:51 [core.py:343]   File "/srv/vllm/v1/sample/rejection_sampler.py", line 406, in sample_recovered_tokens
    ERROR 03-27 11:38:51 [core.py:343]   File "/opt/env/lib/python3.10/dist-packages/triton/compiler/compiler.py", line 417, in __getattribute__
    ERROR 03-27 11:38:51 [core.py:343]     self._init_handles()
    ERROR 03-27 11:38:51 [core.py:343] RuntimeError: Triton Error [ZE]: 0x78000011
- source: https://github.com/vllm-project/vllm-xpu-kernels/issues/92
  finding: no-fp64
  log: |2
    (Worker pid=1123) ERROR 04-21 10:59:44 [multiproc_executor.py:800] RuntimeError: Required aspect fp64 is not supported on the device
