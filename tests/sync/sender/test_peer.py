import re
from pathlib import Path

from crosscard.sync.sender import peer


def test_no_other_module_changes_a_peer():
    change = re.compile(r"\bpeer\.[\w.]+(, [\w.]+)* [-+|]?= |\bpeer\.slots\.|\bpeer\.(channel|transport)\.send\(")
    own = Path(peer.__file__)
    others = [path for path in own.parents[1].rglob("*.py") if path != own]
    assert [(path.name, found[0]) for path in others for found in change.finditer(path.read_text())] == []
