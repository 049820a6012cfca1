"""What a release has stored opens whole."""

import json
from pathlib import Path

import msgspec

from crosscard.doctor import compare

DOCTORS_FILE = Path(__file__).with_name("doctor-format-1.json")
"""What `doctor --json` of 0.1.0 printed for two mock cards with a faulty driver."""


def test_a_released_doctors_file_opens_whole():
    assert json.loads(msgspec.json.encode(compare.load(DOCTORS_FILE))) == json.loads(DOCTORS_FILE.read_text())


def test_a_later_doctors_file_may_add_probes_and_fields(tmp_path):
    later = json.loads(DOCTORS_FILE.read_text())
    later["probes"].append(later["probes"][0] | {"name": "later", "added": 1})
    (tmp_path / "later.json").write_text(json.dumps(later))
    [difference] = compare.compare(compare.load(DOCTORS_FILE), compare.load(tmp_path / "later.json"))
    assert difference.name.startswith("later through") and difference.a is None
