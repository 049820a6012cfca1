"""The Markdown bug report. Whatever came from a driver or from the environment is redacted and set as code."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from crosscard.cards import Card
from crosscard.doctor.redact import redactor, without_addresses
from crosscard.doctor.results import LEVEL_ZERO, Examination, Probe
from crosscard.text import printable

_SCRIPTS = {
    "allocate": 'print(torch.ones(1, device="{device}:{index}").cpu())',
    "host-ram": """print(*(line for line in open("/proc/meminfo") if "Available" in line))
kept = torch.zeros(2 << 30, dtype=torch.uint8, device="{device}:{index}")
kept[-1].item()
print(*(line for line in open("/proc/meminfo") if "Available" in line))""",
    "peer-copy": """sent = torch.randint(256, (8 << 20,), dtype=torch.uint8)
print(torch.equal(sent.to("{device}:{index}").to("{device}:{peer}").cpu(), sent))""",
    "free-memory": """from vllm.platforms import current_platform
from vllm.utils.mem_utils import MemorySnapshot

print(MemorySnapshot(device="{device}:{index}").free_memory, torch.{device}.mem_get_info({index})[0])""",
    "broadcast": """rank, index = int(sys.argv[1]), int(sys.argv[2])
torch.{device}.set_device(index)
torch.distributed.init_process_group("{backend}", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
data = torch.full((8 << 20,), 1 - rank, dtype=torch.uint8, device=f"{device}:{{index}}")
torch.distributed.broadcast(data, src=0)
print(bool((data.cpu() == 1).all()))""",
}


def write_markdown(examination: Examination, env: Mapping[str, str]) -> str:
    redact = redactor(env)

    def free(text: str) -> str:
        return without_addresses(redact(text))

    lines = ["# crosscard doctor report", "", "## Findings", ""]
    for found in examination.findings:
        lines += [f"### {found.id}", "", found.cause, "", *_block(map(free, found.evidence)), found.remedy, ""]
    if not examination.findings:
        lines += ["None.", ""]
    if examination.notes:
        lines += ["## Notes", "", *_block(map(free, examination.notes))]
    lines += _table("Versions", ("Part", "Version"), [(k, redact(v)) for k, v in examination.versions.items()])
    cards = [
        (c.card, "hidden" if c.index is None else f"{c.device}:{c.index}", free(c.name), c.pci, _gib(c), _link(c))
        for c in examination.cards
    ]
    lines += _table("Cards", ("Card", "Index", "Name", "PCI", "GiB", "Link"), cards)
    variables = [(name, _variable(name, value, free)) for name, value in examination.env.items()]
    lines += _table("Environment", ("Variable", "Value"), variables)
    probes = [
        (p.name, p.layer, " ".join(p.cards), p.visible, p.setting, p.status, free(p.detail)) for p in examination.probes
    ]
    lines += _table("Probes", ("Probe", "Layer", "Cards", "Visible", "Setting", "Result", "Detail"), probes)
    lines += ["## Reproduction", "", *_reproduction(examination)]
    for probe in examination.probes:
        if probe.output.strip() and not probe.setting:
            lines += [f"## Output of {probe.title}", "", *_block([free(probe.output.strip())])]
    return "\n".join(lines)


def _variable(name: str, value: str, free: Callable[[str], str]) -> str:
    return "<host>" if re.search("(COMM_ID|HOST(ID|NAME|_LIST)?|ADDR(ESS)?|_IP(_PORT)?)$", name) else free(value)


def _gib(card: Card) -> str | None:
    return f"{card.memory_bytes / 2**30:.1f}" if card.memory_bytes else None


def _link(card: Card) -> str | None:
    return f"PCIe {card.pcie_generation}.0 x{card.pcie_lanes}" if card.pcie_generation and card.pcie_lanes else None


def _reproduction(examination: Examination) -> list[str]:
    probe = next((p for p in examination.probes if p.failed and p.name in _SCRIPTS and not p.setting), None)
    if probe is None:
        return _block(["crosscard doctor"], "sh")
    device, indices = probe.cards[0].split(":")[0], [int(card.split(":")[1]) for card in probe.cards]
    alone = probe.visible == "alone"
    script = _SCRIPTS[probe.name].format(
        device=device, index=0 if alone else indices[0], peer=indices[-1], backend=probe.layer
    )
    imports = "import sys\n\nimport torch\n" if probe.name == "broadcast" else "import torch\n"
    lines = [f"The failure of {probe.title}. Save this as `repro.py`:", "", *_block([imports, script], "python")]
    lines += ["Then run it under the environment above:", "", *_block(_commands(probe, indices, examination), "sh")]
    if probe.layer == LEVEL_ZERO:
        lines += ["The probe made the Level Zero calls itself, so `crosscard doctor` shows the same without torch.", ""]
    return lines


def _commands(probe: Probe, indices: Sequence[int], examination: Examination) -> list[str]:
    def masked(index: int) -> str:
        card = next(card for card in examination.cards if f"{card.device}:{card.index}" == probe.cards[index])
        if card.device == "cuda":
            return f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={card.card} python repro.py"
        return f"env -u ONEAPI_DEVICE_SELECTOR ZE_AFFINITY_MASK={card.mask_entry} python repro.py"

    alone = probe.visible == "alone"
    if probe.name != "broadcast":
        return [masked(0) if alone else "python repro.py"]
    ranks = [f"{masked(rank)} {rank} 0" if alone else f"python repro.py {rank} {indices[rank]}" for rank in (0, 1)]
    return [f"{ranks[0]} &", ranks[1]]


def _table(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    body = [head, ["---"] * len(head), *([_cell(value) for value in row] for row in rows)]
    return [f"## {title}", "", *(f"| {' | '.join(row)} |" for row in body), ""] if rows else []


def _cell(value: object) -> str:
    text = "unknown" if value is None else " ".join(printable(str(value)).split()).replace("|", r"\|")
    if re.fullmatch(r"[A-Za-z0-9 -]*", text):
        return text
    ticks = _fence(text, least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _block(lines: Iterable[str], language: str = "text") -> list[str]:
    text = printable("\n".join(lines))
    ticks = _fence(text, least=3)
    return [ticks + language, text, ticks, ""]


def _fence(text: str, least: int) -> str:
    """More backticks than any run in `text`, which therefore cannot close it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
