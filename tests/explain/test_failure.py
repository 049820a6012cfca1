"""What is said of a failure whose cause is not certain."""

import pytest

from crosscard.explain import explain_logs
from crosscard.explain.passages import BLOCK
from tests.explain.lines import BARE_OOM, GONE, IN_LOADER, MASK, NO_XPU, STARTING, STEP, WATCHDOG, XE

ECHO = "RuntimeError: Engine core initialization failed. See root cause above.\n"
UNKNOWN = "RuntimeError: level_zero backend failed with error: 45 (UR_RESULT_ERROR_INVALID_ARGUMENT)\n"


def frame(path):
    return f'  File "{path}", line 9, in run\n'


def unexplained(*texts):
    explanation = explain_logs({str(n): [text] for n, text in enumerate(texts)})
    assert explanation.findings == []
    return explanation.unexplained


@pytest.mark.parametrize(
    ("layer", "above", "error"),
    [
        ("host memory", "", "MemoryError: std::bad_alloc"),
        ("operating system", "", "failed (exitcode: -9) local_rank: 0 (pid: 7)"),
        ("native code", "", "Bus error (core dumped)"),
        ("dynamic loader", "", "OSError: libcudnn.so.9" + GONE),
        ("card memory", "", BARE_OOM),
        ("card selection", "", "RuntimeError: The device index is out of range. It must be in [0, 1), but got 1."),
        ("network", "", "torch.distributed.DistNetworkError: failed to listen, name: EADDRINUSE"),
        ("oneCCL", "", "|CCL_ERROR| base_thread.cpp:36 start: entry failed"),
        ("NCCL", "", "RuntimeError: NCCL error: unhandled system error"),
        ("MPI", "", "Abort(1): Fatal error in PMPI_Init: Other MPI error"),
        ("Triton", "", "RuntimeError: Triton Error [ZE]: 0x78000011"),
        ("kernel driver", "", XE + "*ERROR* GT0: GuC mmio request 0x4509: failure 0x306"),
        ("oneDNN", "", "RuntimeError: could not create an engine"),
        ("Intel runtime", MASK, UNKNOWN),
        ("Intel runtime", "", "zeModuleCreate returned 0x70000004"),
        ("weight loader", IN_LOADER, "AssertionError"),
        ("torch.distributed", "", "torch.distributed.DistStoreError: Timed out after 301 seconds"),
        ("CUDA", "", "RuntimeError: CUDA error: device-side assert triggered"),
        ("Python packages", "", "ModuleNotFoundError: No module named 'peft'"),
        ("weight loader", STARTING + IN_LOADER + "    assert a == b\n", "[rank0]: AssertionError"),
        ("disk", "", "OSError: [Errno 28] No space left on device"),
        (
            "checkpoint",
            frame("site-packages/torch/nn/module.py"),
            "RuntimeError: Error(s) in loading state_dict for M:",
        ),
        ("NCCL", "", WATCHDOG),
        ("compiler", "", "LLVM ERROR: out of registers"),
        ("compiler", "", "main.cpp:9:1: internal compiler error: in expand_expr"),
        ("SGLang", frame("/env/sglang/srt/managers/scheduler.py"), "ValueError: bad"),
        ("torch.compile", frame("torch/_dynamo/exc.py"), "torch._dynamo.exc.Unsupported: call_function"),
        ("datasets", frame("vllm/x.py") + frame("site-packages/datasets/load.py"), "ValueError: bad"),
        ("verl", frame("/srv/verl/trainer/main.py") + frame("/usr/lib/python3.12/queue.py"), "_queue.Empty"),
        ("the program", frame("train.py") + "    raise ValueError(message)\n", "StopIteration"),
        ("unknown", frame("/env/vllm/x.py") + "a line of other output\n" * 20, "ValueError: bad"),
        ("unknown", "", "KeyError: 'catalog lookup'"),
        ("unknown", "", "python3: main.c:9: run: Assertion `n > 0' failed."),
        ("unknown", "", "terminate called after throwing an instance of 'std::runtime_error'"),
        ("vLLM", "", "ERROR [multiproc_executor.py:135] Worker proc VllmWorker-3 died unexpectedly"),
        ("native code", "", "Segmentation fault (core dumped)"),
        ("torch", '  File "/env/torch/nn/functional.py", line 9, in pad\n', "ValueError: bad padding"),
        ("the program", STARTING + '  File "train.py", line 9, in score\n', "KeyError: 'prompt'"),
    ],
)
def test_layer_and_error(layer, above, error):
    found = unexplained(above + error)
    assert (found.layer, found.error) == (layer, error.strip())
    assert "`" in found.probe


def test_the_first_real_error_is_quoted():
    noise = (
        "UserWarning: Failed to load an extension. ImportError: no such thing\n"
        "ERROR 03-02 11:40:12 [core.py:340] EngineCore failed to start.\n"
        "ERROR 03-02 11:40:12 [core.py:340]     raise RuntimeError(\n"
    )
    assert unexplained(noise + ECHO + UNKNOWN + "ValueError: later\n" + ECHO).error == UNKNOWN.strip()


@pytest.mark.parametrize("gap", [0, 2 * BLOCK])
def test_an_error_that_the_run_got_past_gives_way(gap):
    assert unexplained("ConnectionError: retrying\n" + "-\n" * gap + STEP + UNKNOWN).error == UNKNOWN.strip()


def test_a_healthy_log_has_no_error():
    assert unexplained(MASK + "WARNING: RuntimeError: ignored\n" + STEP) is None


def test_a_finding_needs_no_layer():
    assert explain_logs({"log": [NO_XPU]}).unexplained is None


def test_the_log_with_the_real_error_is_named():
    assert unexplained(ECHO, UNKNOWN, STEP).error == "1: " + UNKNOWN.strip()


def test_a_frame_in_the_block_before_names_the_layer():
    lines = ["." * BLOCK + "\n" + IN_LOADER, "AssertionError"]
    assert explain_logs({"": lines}).unexplained.layer == "weight loader"


def test_a_log_that_stops_is_no_hang_when_another_has_failed():
    assert unexplained(MASK, UNKNOWN).error == "1: " + UNKNOWN.strip()


def test_work_in_one_log_does_not_clear_a_hang_in_another():
    explanation = explain_logs({"trainer": [MASK + "KeyboardInterrupt"], "server": [STEP]})
    assert [found.id for found in explanation.findings] == ["mask-hides-peer"]
