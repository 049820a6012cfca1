import re
from pathlib import Path

from crosscard.explain.catalogue import CATALOGUE

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"


def test_page_has_each_finding_in_the_catalogues_words():
    entries = dict(re.findall(r"^### (\S+)\n(.*?)(?=^#|\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    assert list(entries) == list(CATALOGUE)
    for id, (cause, remedy) in CATALOGUE.items():
        text = " ".join(entries[id].split())
        assert text.startswith("- **Shows as:**"), id
        assert f"**Cause:** {cause} - **Remedy:** {remedy}" in text, id


def test_each_remedy_names_a_command():
    assert [id for id, entry in CATALOGUE.items() if "`crosscard " not in entry.remedy] == []
