"""The facts around a message: whether work went on, what the host has, and how the log ends."""

from crosscard.explain.signs.sign import Clue, Sign, near, preceded_by, unless

_TASKS = ("broadcast", "reduce", "gather", "sync", "training", "weights")
_LATER_STEPS = ("profile_run", "determine_available_memory", "execute_model", "training_step", "backward")
_ENDED = r"\d{0,9}:?(?:is|was)?(?:done|ok|complete|finished|succe|passed|took|verified)"
_ON_THE_HOST = near(r"loading | fetching | download | map: | examples", 90)
_COUNT = r"(?:\(\))? (?:[:=]{1,2}|is|->)"
# Builds from 38646 on have neither the false out-of-memory error nor the false reading of no free memory.
_FIXED_BUILD = r"\d\d?\.(?:386(?:4[6-9]|[5-9]\d)|38[7-9]\d\d|39\d{3}|[4-9]\d{4})"

SIGNS = (
    Sign(Clue.WORK, "Application startup complete"),
    Sign(Clue.WORK, "Available KV cache memory"),
    Sign(Clue.WORK, "KV cache size:"),
    Sign(Clue.WORK, "Model loading took"),
    Sign(Clue.WORK, "Avg generation throughput:", r"[1-9]"),
    Sign(Clue.WORK, "HTTP/1.1 200", r"(?<=completionshttp/1.1200) | (?<=generate/http/1.1200)"),
    # A progress bar shows "?" for its rate until a step has ended.
    Sign(Clue.WORK, "it/s", r"(?<=\dit/s)", where=unless(_ON_THE_HOST)),
    Sign(Clue.WORK, "s/it", r"(?<=\ds/it)", where=unless(_ON_THE_HOST)),
    Sign(Clue.WORK, "loss", r"[:=]?-?\d"),
    Sign(Clue.WORK, "reward", r"[:=]?-?\d"),
    Sign(Clue.WORK, "step", r"[:=]?(?:[2-9]|[1-9]\d) | \d{1,9}:?(?:done|ok|complete|finished)"),
    *(Sign(Clue.WORK, task, _ENDED) for task in _TASKS),
    Sign(Clue.PROGRESS, "/s", r"(?<=\dit/s) | (?<=\d[mg]b/s) | (?<=\d[mg]ib/s) | (?<=tok/s)"),
    Sign(Clue.PROGRESS, "s/it", r"(?<=\ds/it)"),
    *(Sign(Clue.PROGRESS, word) for word in ("completed", "finished", "succe", "passed", "saved", "done", "took")),
    Sign(Clue.PROGRESS, "exit", r"(?:ed)?(?:with)?(?:code|status)[:=]?0"),
    Sign(Clue.PROGRESS, "tensor(["),
    Sign(Clue.PROGRESS, "epoch", r"[:=]?[1-9]"),
    *(Sign(Clue.LOADING, phrase) for phrase in ("Starting to load model", "in load_model")),
    *(Sign(Clue.LOADED, f"in {function}") for function in _LATER_STEPS),
    Sign(Clue.LOADED, "Loading safetensors checkpoint shards"),
    *(Sign(Clue.IDLE, phrase) for phrase in ("CCL_WARN", "GET /health", "Running: 0 reqs", "?it/s", "waiting for")),
    Sign(Clue.STALL, "KeyboardInterrupt"),
    Sign(Clue.STALL, "^C"),
    Sign(Clue.STALL, "timed out"),
    Sign(Clue.STALL, "timeout", r"error|expired|\(ms\)|after|waiting | \(\d{1,2}:\d\d:\d\d\)!"),
    Sign(Clue.STALL, "No available shared memory broadcast block"),
    Sign(Clue.STALL, "DUE TO TIME LIMIT"),
    Sign(Clue.STALL, "was not healthy at"),
    Sign(Clue.SCRIPT_ERROR, "Error:", where=preceded_by("key|type|attribute|name|division|notfound|syntax", 10)),
    Sign(
        Clue.ERROR,
        "Error",
        where=preceded_by("runtime|value|index|assertion|import|implemented|memory|os|ccl_|result_", 12),
    ),
    Sign(Clue.ERROR, "Segmentation fault"),
    Sign(Clue.ERROR, "core dumped"),
    Sign(Clue.ERROR, "died unexpectedly"),
    Sign(Clue.ERROR, "failed (exitcode:"),
    Sign(Clue.INTEL, "xpu", r":\d | _worker | (?<=\+xpu) | (?<=torch[./]xpu) | (?<=[e=:(]xpu) | (?<=platformxpu)"),
    *(Sign(Clue.INTEL, word) for word in ("=xccl", "level_zero", "ZE_AFFINITY_MASK", "Arc(TM)", "Intel Arc", "oneAPI")),
    Sign(Clue.INTEL, "intel", r"_extension_for | /llm-scaler | /driver\.py"),
    Sign(Clue.ONECCL, "ccl", r"(?<![nr]ccl) (?: _warn | _error | _info | _atl_ | (?<=oneccl) | (?<=xccl) )"),
    Sign(Clue.ONECCL, "atl_ofi"),
    Sign(Clue.ONE_CARD, "ZE_AFFINITY_MASK=", r"\d(?![,\d])"),
    Sign(Clue.ONE_CARD, "count", rf"(?:(?<=device_count)|(?<=devicecount)) {_COUNT} 1(?!\d)"),
    Sign(Clue.SEVERAL_CARDS, "ZE_AFFINITY_MASK=", r"\d,\d"),
    Sign(Clue.SEVERAL_CARDS, "count", rf"(?:(?<=device_count)|(?<=devicecount)) {_COUNT} [2-9]"),
    Sign(Clue.SEVERAL_CARDS, "devices", r"(?:visible|found|incontext)?[:=][2-9](?!,)"),
    Sign(
        Clue.SEVERAL_CARDS,
        "devices",
        where=preceded_by(r"(?:[2-9]|(?<!least)two) (?:sycl|xpu|gpu|level-?zero|visible)?", 20),
    ),
    Sign(Clue.SEVERAL_CARDS, "gpus", where=preceded_by(r"[2-9]|two", 3)),
    Sign(Clue.SEVERAL_CARDS, "SELECTOR=level_zero:", r"\d,\d"),
    Sign(Clue.BATTLEMAGE, "Arc", r"(?:\(tm\))?(?:pro)?b[5-7]\d"),
    Sign(Clue.DISCRETE, "Arc", r"(?:\(tm\))?(?:pro)?[ab][3-7]\d"),
    Sign(Clue.FIXED_DRIVER, "driver", r"_?version[:=]?\d\d?\." + _FIXED_BUILD),
    Sign(Clue.FIXED_DRIVER, "runtime", r"(?:(?<=compute-runtime)|(?<=computeruntime))[:=]?\d\d\." + _FIXED_BUILD),
    Sign(Clue.FIXED_DRIVER, "[1.", _FIXED_BUILD),
)
