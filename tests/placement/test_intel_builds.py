"""`run` against stand-ins for Intel's builds of vLLM, which hold only the lines that give each away."""

import os
import sys

import pytest

from crosscard import UsageError
from crosscard.placement.intel_builds import NEEDS
from crosscard.placement.vllm_install import VllmInstall, find_vllm
from tests.placement.test_plan import A770, SERVE, added, planned

PUNICA = "lora/punica_wrapper/punica_xpu.py"
SWITCHES = "model_executor/layers/esimd_utils.py"
FP8 = "model_executor/kernels/linear/scaled_mm/xpu.py"
INT4 = "model_executor/layers/quantization/sym_int4.py"
OFFLOAD = "VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT"
PATCHED = VllmInstall("0.21.1.dev0+gad7125a43.xpu", False, True, tuple(NEEDS))
STOCK = VllmInstall("0.21.0", False, True)


@pytest.mark.parametrize(
    ("file", "text", "needs"),
    [
        (PUNICA, "        if self.no_lora:\n            return  # \udcff\n", ("compiled-lora",)),
        (PUNICA, "if no_lora_flag.item():\n    return\n", ()),
        (PUNICA, "return not torch.compiler.is_compiling() and self.no_lora\n", ()),
        ("lora/punica_wrapper/punica_cpu.py", "if self.no_lora:\n    return\n", ()),
        (SWITCHES, 'off = read("DISABLE_ESIMD_INT4")\n', ("fused-decode",)),
        (SWITCHES, 'off = read("VLLM_XPU_DISABLE_ESIMD_INT4")\n', ()),
        (FP8, "esimd_gemv_fp8_pert(a, b, c, d)\n", ("fp8-dtype",)),
        (FP8, 'kernel = find("esimd_gemv_fp8_pert")\n', ()),
        (INT4, f"if {OFFLOAD}:\n    return [torch.half]\n", ("int4-dtype", "int4-reload")),
        (INT4, "return [torch.half, torch.bfloat16]\n", ()),
    ],
)
def test_a_need_is_known_by_the_installed_code(tmp_path, file, text, needs):
    files = {
        "vllm/__init__.py": "raise SystemExit('imported')",
        "vllm-0.21.0.dist-info/METADATA": "Name: vllm\nVersion: 0.21.0\n",
        f"vllm/{file}": text,
    }
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(os.fsencode(content))
    assert find_vllm([sys.executable], 0, {"PYTHONPATH": str(tmp_path)}, use_runner=False).needs == needs


def extra(flags="", **options):
    """The flags, variables and notes that Intel's build gets, and vLLM's own does not."""
    ours, stock = (planned(f"{SERVE} {flags}", install=install, **options) for install in (PATCHED, STOCK))
    server, plain = ours.roles["server"], stock.roles["server"]
    assert server.command[: len(plain.command)] == plain.command
    notes = "\n".join(note for note in ours.notes if note not in stock.notes)
    return " ".join(server.command[len(plain.command) :]), dict(server.env.items() - plain.env.items()), notes


@pytest.mark.parametrize("options", [{"lora": True}, {"flags": "--enable-lora"}, {"lora": True, "trainer": None}])
def test_an_adapter_gets_an_eager_server_with_no_fused_decoding(options):
    flags, env, notes = extra(**options)
    assert flags == "--enforce-eager"
    paths = ("INT4", "ATTN_INPUT_NORM", "GDN_INPUT_NORM", "GDN_PROJ", "GDN_OUTPROJ", "DENSE_INT4", "QKV_PROJ_INT4")
    assert env == {f"DISABLE_ESIMD_{path}": "1" for path in (*paths, "MOE")}
    assert "server gets --enforce-eager, as this build of vLLM leaves the adapter out" in notes
    assert all(f"{variable}=1" in notes for variable in env)


@pytest.mark.parametrize("options", [{}, {"flags": "-O3"}, {"flags": "--enable-lora", "trainer": None}])
def test_a_server_that_is_sent_no_adapter_keeps_its_speed(options):
    assert extra(**options) == ("", {}, "")


@pytest.mark.parametrize(
    "flags",
    [
        *("--enforce_eager", "--enforce-e", "-O3 --enforce-eager", "--no-enforce-eager --enforce-eager"),
        *("-O0", "-O 0", "-cc.mode=NONE -O3", """--no-enforce-eager -cc '{"mode": 0}'"""),
    ],
)
def test_the_users_own_way_not_to_compile_is_kept(flags):
    assert extra(flags, lora=True)[0] == ""


@pytest.mark.parametrize("config", ["""'{"cudagraph_mode": "NONE"}'""", "{broken"])
def test_a_compilation_config_with_no_mode_still_compiles(config):
    assert extra(f"-cc {config}", lora=True)[0] == "--enforce-eager"


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--quantization fp8", "--dtype float16"),
        ("-q=fp8 --dtype auto", "--dtype float16"),
        ("--quant sym_int4", "--dtype float16"),
        ("-q fp8 --dtype half", ""),
        ("-q gptq --dtype bfloat16", ""),
    ],
)
def test_quantising_takes_float16(flags, wanted):
    assert extra(flags)[0] == extra(flags, trainer=None)[0] == wanted


def test_float16_is_added_once():
    assert added(f"{SERVE} -q fp8", install=PATCHED, name=A770).count("--dtype") == 1


def test_sym_int4_is_loaded_so_that_it_can_be_loaded_again():
    _, env, notes = extra("-q sym_int4")
    assert (env, "host memory" in notes) == ({OFFLOAD: "1"}, True)
    assert extra("-q sym_int4", lora=True)[1][OFFLOAD] == "1"
    assert extra("-q sym_int4", trainer=None)[1] == extra("-q fp8")[1] == {}
    assert extra("-q sym_int4 --dtype half", environ={OFFLOAD: "1"}) == ("", {}, "")


@pytest.mark.parametrize("variable", [OFFLOAD, "DISABLE_ESIMD_INT4"])
def test_a_variable_that_an_adapter_may_not_need_is_kept(variable):
    result = planned(f"{variable}=0 {SERVE} -q sym_int4", install=PATCHED, lora=True)
    assert result.roles["server"].env[variable] == "0"
    assert any(note.startswith(f"keeping {variable}=0 for server, though") for note in result.notes)


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ("--no-enforce-eager", {"lora": True}, "has --no-enforce-eager, but .* Give it --enforce-eager"),
        ("--enforce_eager False", {"lora": True}, "has --enforce-eager False"),
        ("-O3", {"lora": True}, "has -O3"),
        ("""--enable-lora -O0 -cc '{"mode": 3}'""", {}, "has mode 3 in --compilation-config"),
        ("-q fp8 --dtype bfloat16", {}, "has --dtype bfloat16, but .* Use --dtype float16"),
        ("-q fp8 --dtype float32", {"name": A770}, "has --dtype float32"),
        ("-q sym_int4", {"environ": {OFFLOAD: "0"}}, f"has {OFFLOAD}=0, but .* Set it to 1"),
    ],
)
def test_what_cannot_work_is_refused(flags, options, reason):
    planned(f"{SERVE} {flags}", install=STOCK, **options)
    with pytest.raises(UsageError, match=reason):
        planned(f"{SERVE} {flags}", install=PATCHED, **options)


@pytest.mark.parametrize("server", [f"docker run image {SERVE}", "./serve.sh"])
@pytest.mark.parametrize("device", ["xpu", "cuda"])
def test_a_build_that_cannot_be_seen_gets_advice(server, device):
    notes = planned(server, install=None, lora=True, device=device).notes
    assert any("--enforce-eager" in note for note in notes) == (device == "xpu")


@pytest.mark.parametrize(
    ("trainer", "rank", "note"),
    [
        ("--lora_r 16", 16, "lora_r 16"),
        ("--lora-r=4", 8, "lora_r 4"),
        ("--lora_r 96", 128, "lora_r 96"),
        ("--config c.yaml", 32, "lora_r 32"),
        ("--lora_r many", 64, "a lower one"),
        ("", 64, "a lower one"),
    ],
)
def test_the_rank_is_padded_no_further_than_the_trainer_needs(trainer, rank, note, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("lora_r: 32")
    options = {"trainer": f"python t.py {trainer}", "lora": True}
    assert added(**options).endswith(f"--max-lora-rank {rank}")
    assert [note in each for each in planned(**options).notes] == [True]
    assert planned(f"{SERVE} --max-lora-rank 256", **options).notes == ()
