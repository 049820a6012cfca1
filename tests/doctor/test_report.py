import getpass
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from crosscard import UsageError
from crosscard.cards import Card
from crosscard.doctor.compare import compare, load
from crosscard.doctor.redact import redactor, without_addresses
from crosscard.doctor.report import write_markdown
from crosscard.doctor.results import FORMAT, Examination, Probe
from crosscard.explain.findings import finding
from crosscard.text import printable
from tests.level_zero import hosts
from tests.level_zero.hosts import PAIR, Gpu, Host, bare_python, crosscard

HOSTILE = "Arc \x1b[2J[red]<img src=x> ``` | [link](http://x) \u202e"


def examination(text, name="allocate", visible="together", cards=("xpu:0",)):
    listed = [Card(n, text, "u", index=n, mask_entry=str(n + 2)) for n in range(2)]
    probe = Probe(name, "xccl" if name == "broadcast" else "torch", cards, visible, "error", detail=text, output=text)
    findings = [finding("probe-failed", text)]
    return Examination(FORMAT, {"torch": text}, {"ZE_X": text}, listed, [probe], [text], findings, None)


def structure(markdown):
    """The document's blocks, and any markup within them that is not code."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inline = [child.type for token in tokens for child in token.children or ()]
    return [token.type for token in tokens], set(inline) - {"text", "code_inline"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The JSON of a working stack and a broken one, and the report of the broken one."""
    folder = tmp_path_factory.mktemp("doctor")
    broken = Host((Gpu(0x83, HOSTILE), PAIR[1]), "peer-residency", build=37020).env(
        CCL_ZE_IPC_EXCHANGE="sockets",
        CCL_KVS_IP_PORT="node7.corp_4000",
        HF_TOKEN="s3cr3t-value",
        CCL_AUTH_TOKEN="s3cr3t-too",
        LD_LIBRARY_PATH=f"/home/alice/lib:/data/{getpass.getuser()}/lib",
        CCL_LOG_FILE=f"{socket.gethostname()}.s3cr3t-value.log",
    )
    for name, env in (("good", hosts.HEALTHY_PAIR.env()), ("bad", broken)):
        done = crosscard("doctor", "--json", "--report", f"{name}.md", "--python", bare_python(), env=env, cwd=folder)
        (folder / f"{name}.json").write_text(done.stdout)
    return folder


def test_the_report_holds_versions_probes_and_a_reproduction_and_no_names(saved):
    report = (saved / "bad.md").read_text()
    assert "| compute runtime build | 37020 |" in report
    assert "| allocate | level-zero | `xpu:1` | together | `UMF_PROXY=0` | error |" in report
    assert 'torch.ones(1, device="xpu:0")' in report
    assert "`/home/<user>/lib:/data/<user>/lib`" in report
    assert "`<host>.***.log`" in report
    assert "| `CCL_ZE_IPC_EXCHANGE` | sockets |" in report
    assert "s3cr3t" not in report
    assert "node7" not in report
    assert structure(report)[1] == set()


def test_json_holds_no_control_character_or_secret(saved):
    text = (saved / "bad.json").read_text()
    assert text.isascii()
    assert "s3cr3t" not in text
    assert printable(text) == text
    assert json.loads(text)["cards"][0]["name"] == HOSTILE


def test_compare_shows_what_differs(saved):
    done = crosscard("doctor", "--compare", "good.json", "bad.json", env=None, cwd=saved)
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert "finding  false-oom: (none) -> found" in lines
    assert "version  compute runtime build: 39000 -> 37020" in lines
    assert "probe    allocate through level-zero on xpu:0, with peers visible: pass -> error" in lines
    assert "alone" not in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_saved_on_windows_does_not_differ(saved, tmp_path, encoding):
    (tmp_path / "copy.json").write_text((saved / "good.json").read_text(), encoding=encoding, newline="\r\n")
    assert compare(load(saved / "good.json"), load(tmp_path / "copy.json")) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("crosscard: listing cards\n{}", "without -t"),
        ('{"cards": []}', "missing required field"),
        ('{"format": 2}', "its format is 2"),
        pytest.param("[" * 100_000, "not the doctor's JSON", id="deep"),
        pytest.param(" " * (17 << 20), "over 16 MiB", id="large"),
    ],
)
def test_compare_refuses_other_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "a.json")


def test_a_report_that_cannot_be_written_is_refused_before_probing(tmp_path):
    done = crosscard("doctor", "--report", tmp_path / "missing/report.md", env=None)
    assert done.returncode == 2
    assert done.stderr.startswith("crosscard: Cannot write the report")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"`|\\\n\r*_<>[]()#~&; \x1b\x85\u2028", "```", "<b>", "a"]), max_size=9).map("".join))
def test_no_text_from_a_driver_changes_the_structure_of_the_report(text):
    report = write_markdown(examination(f"{text}x{text}"), {})
    assert structure(report) == structure(write_markdown(examination("x"), {}))
    assert printable(report) == report


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("token=abc123 and hf_abcdefghijklmnop", "token=*** and ***"),
        ("https://bob:pw@proxy.corp:3128/x", "https://<host>/x"),
        ("bob@box.example.org in /home/bob/x", "<user>@<host> in /home/<user>/x"),
        ("/scratch/carol/env and carol_1, not caroline", "~/env and <user>_1, not caroline"),
    ],
)
def test_redaction(text, redacted):
    assert redactor({"USER": "carol", "HOME": "/scratch/carol"})(text) == redacted


def test_addresses_are_redacted_but_versions_are_not():
    report = write_markdown(examination("10.1.2.3"), {})
    assert report.count("10.1.2.3") == report.count("| torch | `10.1.2.3` |") == 1


@pytest.mark.parametrize("address", ["2001:db8::7", "FD00:1:2:3:4:5:6:7", "fe80::1a2b:3c4d"])
def test_ipv6_addresses_are_redacted(address):
    assert (
        without_addresses(f"to [{address}]:29500 from addr:{address}.") == "to [<address>]:29500 from addr:<address>."
    )


def test_what_only_resembles_an_ipv6_address_is_kept():
    text = "[::1]:80, x[1::2], c10::Error, std::bad_alloc, PCI 2000:83:00.0 and 2026:12:31:04:35"
    assert without_addresses(text) == text


@pytest.mark.parametrize("name", ["allocate", "host-ram", "peer-copy", "broadcast"])
def test_each_reproduction_is_python_under_the_probes_masks(name):
    cards = ("xpu:0", "xpu:1") if name in ("peer-copy", "broadcast") else ("xpu:1",)
    tokens = MarkdownIt().parse(write_markdown(examination("x", name, "alone", cards), {}))
    blocks = {token.info: token.content for token in tokens if token.type == "fence"}
    compile(blocks["python"], "repro.py", "exec")
    assert f"ZE_AFFINITY_MASK={int(cards[0][-1]) + 2} python repro.py" in blocks["sh"]
