"""The messages of vLLM, its weight loaders, and the trainers that sync to it."""

from crosscard.explain.passages import LOOKBEHIND
from crosscard.explain.signs.sign import Clue, Sign, both, near, nearest

# A loader fails in the same words whether a trainer or a checkpoint feeds it. The frames above it tell which.
_SYNC = """
    update_named_param update_model_params update_params update_weight _to_vllm sync_weight _sync_fsdp weightsync
    sync_model_weights receive_weights reload_weights broadcast_weight weight_sync weightupdate syncingweights
    updateparameteronline
"""
# Once a run is under way, only a sync calls the server's loader.
_RUNNING = """
    collective_rpcmethodfailed sharding_manager rollout_mode generate_sequences training_step _prepare_inputs {loss:
    applicationstartupcomplete /init_communicator /collective_rpc
"""
_START = """
    load_model startingtoloadmodel checkpointshards from_engine_args _init_executor =llm( failedtostart
    initializationfailed from_pretrained _load_from_checkpoint _load_best_model load_checkpoint load_adapter
"""
_IN_SYNC = nearest(_SYNC, _START, LOOKBEHIND, 2000)
_AFTER_START = nearest(_SYNC + _RUNNING, _START, LOOKBEHIND, 2000)
_NOT_AT_START = nearest(_SYNC + _RUNNING, _START, LOOKBEHIND, 2000, otherwise=True)
_IN_LOADER = both(near(r"weight_loader | load_weights | loaded_weight | params_dict", 1200, 60), _AFTER_START)
_IN_NCCL_SYNC = near("init_communicator | weight_transfer | vllm_client")

_WRAPPED = r"(?:base_model|\.base_layer|\.lora_[ab]\.|_orig_mod|_wrapped_module|\.modules_to_save|\.original_module)"
_FREE = r"(?:[a-z]{3,4}:\d{1,2})? \( FREE /[\d.]{1,9}gib\) (?:onstartup)? islessthan"

SIGNS = (
    Sign(Clue.ZERO_FREE, "Free memory on device", "(?!cuda)" + _FREE.replace("FREE", r"0(?:\.00?)?")),
    Sign("true-oom", "Free memory on device", _FREE.replace("FREE", r"(?!0(?:\.00?)?/)[\d.]{1,9}")),
    Sign("true-oom", "Free memory on device", "(?=cuda)" + _FREE.replace("FREE", r"0(?:\.00?)?")),
    Sign("true-oom", "No available memory for the cache blocks"),
    Sign("true-oom", "larger than the", r"availablekvcachememory | maximumnumberoftokensthatcanbestoredinkvcache"),
    Sign("true-oom", "Cannot auto-fit max_model_len: not enough GPU memory"),
    Sign("true-oom", "Not enough memory. Please try to increase --mem-fraction-static"),
    Sign("no-bf16", "have bfloat16 accuracy known issue"),
    Sign("no-bf16", "Bfloat16 is only supported on GPUs with compute capability"),
    Sign("sync-needs-cuda", "weight-transfer engine, which needs a CUDA device"),
    Sign("sync-needs-cuda", "NCCL only supports CUDA and ROCm backends", where=_IN_NCCL_SYNC),
    Sign("sync-needs-cuda", "Torch not compiled with CUDA enabled", where=_IN_NCCL_SYNC),
    Sign("sync-needs-cuda", "Found no NVIDIA driver on your system", where=_IN_NCCL_SYNC, needs=Clue.INTEL),
    Sign("sync-same-device", "Attempting to use the same", r"(?:cuda|xpu)?device"),
    Sign("sync-stale-group", "Weight update group already initialized"),
    Sign("sync-stale-group", "called while a weight update is already active"),
    Sign("sync-stale-group", "group name has already been created", where=near("weights?_update_group", 1500, 300)),
    Sign("sync-name-mismatch", "no module or parameter named", where=_AFTER_START),
    Sign("sync-name-mismatch", "weights were not initialized from checkpoint", where=_IN_SYNC),
    Sign("sync-name-mismatch", "Attempted to load nested weight", where=_AFTER_START),
    Sign("sync-name-mismatch", "Unexpected key(s) in state_dict", where=_IN_SYNC),
    Sign("sync-name-mismatch", "KeyError:", r"\w{1,60}\.[\w.]{1,120}", where=_IN_LOADER),
    Sign("sync-name-mismatch", "KeyError:", r"[\w.]{1,160}?\.(?:weight|bias)", where=_IN_SYNC),
    # Only a trainer has these names, unless the log shows a checkpoint of one being loaded.
    Sign("sync-name-mismatch", "no module or parameter named", rf"[\w.]{{0,120}}? {_WRAPPED}", where=_NOT_AT_START),
    Sign(
        "sync-name-mismatch",
        "KeyError:",
        rf"[\w.]{{0,120}}? {_WRAPPED} [\w.]{{0,120}}? (?:weight|bias)",
        where=_NOT_AT_START,
    ),
    Sign(
        "sync-shape-mismatch",
        "assert",
        r"(?:param|self|loaded_weight|expert_data)[\w.]{0,12} \. (?:shape|size\(\)) (?:\[\w{1,12}\])? ==",
        where=both(near("assertionerror", 0, 1500), _IN_LOADER),
    ),
    Sign("sync-shape-mismatch", "Attempted to load weight (", where=_AFTER_START),
    Sign("sync-shape-mismatch", "Tried to load weights of size", where=_AFTER_START),
    Sign("sync-shape-mismatch", "size mismatch for", where=_IN_SYNC),
    Sign("sync-shape-mismatch", "exceeds dimension size", where=_IN_LOADER),
    Sign("sync-shape-mismatch", "start out of range (expected to be in range", where=_IN_LOADER),
    Sign("sync-shape-mismatch", "must match the", r"sizeoftensor | existingsize", where=_IN_LOADER),
    Sign("sync-shape-mismatch", "is invalid for input of size", where=_IN_LOADER),
    Sign("sync-shape-mismatch", "doesn't match the broadcast shape", where=_IN_LOADER),
)
