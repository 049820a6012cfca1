import re
from pathlib import Path

from crosscard.explain.catalogue import CATALOGUE

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"


def test_page_lists_each_finding_with_the_start_of_its_cause():
    rows = [f"| `{id}` | {re.split(r'(?<=[.]) ', entry.cause)[0]} |" for id, entry in CATALOGUE.items()]
    assert re.findall(r"^\| `.*", PAGE.read_text().partition("## Findings")[2], re.MULTILINE) == rows


def test_each_remedy_names_a_command():
    assert [id for id, entry in CATALOGUE.items() if "`crosscard " not in entry.remedy] == []
