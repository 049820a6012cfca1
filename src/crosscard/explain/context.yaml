# What the signs in catalogue.yaml refer to. The head of that file is the guide to both.

# Their words are flat text: lower case, with no spaces or quotes.
settings:
  in-a-warning:
    words: &warned "warning [info] willbedense"
    rivals: &raised "traceback .py,line ccl_error"
    before: 500
  outside-a-warning: {words: *raised, rivals: *warned, before: 500, otherwise: true}
  # A loader fails in the same words whether a trainer or a checkpoint feeds it. The frames above it tell which.
  in-a-sync:
    words: >
      update_named_param update_model_params update_params update_weight _to_vllm sync_weight _sync_fsdp weightsync
      sync_model_weights receive_weights reload_weights broadcast_weight weight_sync weightupdate syncingweights
      updateparameteronline
    rivals: &starting >
      load_model startingtoloadmodel checkpointshards from_engine_args _init_executor =llm( failedtostart
      initializationfailed from_pretrained _load_from_checkpoint _load_best_model load_checkpoint load_adapter
      ininit_model inget_model
    before: 16000
    after: 2000
  # Once a run is under way, only a sync calls the server's loader.
  under-way: &under-way
    words: >
      update_named_param update_model_params update_params update_weight _to_vllm sync_weight _sync_fsdp weightsync
      sync_model_weights receive_weights reload_weights broadcast_weight weight_sync weightupdate syncingweights
      updateparameteronline collective_rpcmethodfailed sharding_manager rollout_mode generate_sequences training_step
      _prepare_inputs {loss: applicationstartupcomplete /init_communicator /collective_rpc
    rivals: *starting
    before: 16000
    after: 2000
  not-at-start: {<<: *under-way, otherwise: true}
  in-a-loader:
    words: weight_loader load_weights loaded_weight params_dict updateparameteronline
    before: 1200
    after: 60
  joining-the-server: {words: init_communicator weight_transfer vllm_client}
  # Vulkan, ROCm and CUDA have codes of the same names and numbers.
  in-level-zero:
    words: "[ze] zemem zecommand zeevent zecontext zefence zekernel zemodule zedevice level_zero level-zero levelzero
      l0"
    before: 160
  in-the-kernel-driver: {words: "xe000 i915000 gt0: gt1:", before: 200}
  # A reset loads the firmware again, and prints the same when that fails.
  at-boot: {rivals: tryingreset resetstarted resetting gpuhang enginereset, otherwise: true}
  # Compilers print the same for any project.
  building-for-triton: {words: triton /tmp/tmp temptmp, before: 1500, after: 4000}
  in-tritons-builder:
    words: triton/runtime/build.py tritonruntimebuild.py triton/compiler.py compile_module_from_src __triton_launcher
      spirv_utils

# Messages that are no finding, and decide what others mean.
clues:
  work: # The cards have computed something.
  - says: |
      Application startup complete
      The server is fired up and ready to roll
      {Available KV cache memory|KV cache size:|Model loading took}
      {completions|generate|generate/} HTTP/1.1 200
  - {says: "Avg generation throughput:", then: '[1-9]'}
  - {says: "{loss|reward}", then: '[:=]?-?\d'}
  - {says: step, then: '[:=]?(?:[2-9]|[1-9]\d) | \d{1,9}:?(?:done|ok|complete|finished)'}
  - says: "{broadcast|reduce|gather|sync|training|weights}"
    then: \d{0,9}:?(?:is|was)?(?:done|ok|complete|finished|succe|passed|took|verified)
  # A progress bar shows "?" for its rate until a step has ended.
  - says: "{it/s|s/it}"
    then: (?<=\d....)
    where: [{rivals: "loading fetching download map: examples", before: 90, otherwise: true}]
  progress: # Something ended well, perhaps with no card's help.
  - says: "{completed|finished|succe|passed|saved|done|took|tok/s|tensor([}"
  - {says: "{it/s|s/it|MB/s|GB/s|MiB/s|GiB/s}", then: '(?<=\d....) | (?<=\d.ib/s)'}
  - {says: exit, then: '(?:ed)?(?:with)?(?:code|status)[:=]?0'}
  - {says: epoch, then: '[:=]?[1-9]'}
  loading: # A server has begun to put a model on its cards, which may not hold it.
  - says: "{Starting to load model|in load_model}"
  loaded: # A step that comes after the first allocations.
  - says: |
      in {profile_run|determine_available_memory|execute_model|training_step|backward}
      Loading safetensors checkpoint shards
  idle: # What a process prints while it waits.
  - says: "{CCL_WARN|GET /health|Running: 0 reqs|?it/s|waiting for}"
  stall:
  - says: |
      {KeyboardInterrupt|^C|timed out|DUE TO TIME LIMIT|was not healthy at|crosscard.errors.DeadlineError}
      timeout{Error| expired|(ms)| after| waiting| (#:#:#)!}
      No available shared memory broadcast block
  error:
  - says: |
      {Runtime|Value|Index|Assertion|Import|Implemented|Memory|OS|CCL_|RESULT_|PI_}Error
      {Segmentation fault|core dumped|died unexpectedly|failed (exitcode:}
  script-error: # One that no missing card brings on.
  - says: "{Key|Type|Attribute|Name|Division|NotFound|Syntax}Error:"
  card-error: # One that only a card that is there can give.
  - says: "{_ERROR_OUT_OF_|XPU out of memory|out of device memory}"
  host-killed:
  - says: "{oom-kill|Out of memory: Kill|page allocation failure}"
  intel:
  - says: |
      {xpu:#|xpu_worker|+xpu|torch.xpu|torch/xpu|=xpu|:xpu|(xpu|device xpu|type xpu|platform xpu|=xccl|level_zero}
      {ZE_AFFINITY_MASK|Arc(TM)|Intel Arc|oneAPI|intel_extension_for|intel/llm-scaler|intel/driver.py}
  oneccl:
  - says: "{CCL_WARN|CCL_ERROR|CCL_INFO|CCL_ATL_|oneCCL|xccl|atl_ofi}"
    then: '(?<!nccl_warn)(?<!nccl_info)(?<!nccl_error)'
  one-card:
  - {says: ZE_AFFINITY_MASK=, then: '\d(?![,\d])'}
  - {says: &count "device{_| }count{|()} {:|=|==|is|->}", then: '1(?!\d)'}
  several-cards:
  - {says: "{ZE_AFFINITY_MASK=|SELECTOR=level_zero:}", then: '\d,\d'}
  - {says: *count, then: '[2-9]'}
  - {says: "devices {|visible|found|in context}{:|=}", then: '[2-9](?!,)'}
  - says: "{2|3|4|6|8|two} {GPUs|devices|SYCL devices|XPU devices|GPU devices|visible devices}"
    then: '(?<!leasttwodevices)'
  battlemage:
  - {says: "Arc{|(TM)} {|Pro} B", then: '[5-7]\d'}
  discrete:
  - {says: "Arc{|(TM)} {|Pro} {A|B}", then: '[3-7]\d'}
  # Builds from 38646 on have neither the false out-of-memory error nor the false reading of no free memory.
  fixed-driver:
  - says: "{driver version|driver_version|compute-runtime|compute runtime|[1.}"
    then: '[:=]? (?:\d\d?\.){1,2} (?:386(?:4[6-9]|[5-9]\d) | 38[7-9]\d\d | 39\d{3} | [4-9]\d{4})'
