import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTERNALS = sorted((ROOT / "docs/internals").glob("*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *INTERNALS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_contributors_page_lists_every_internal_one():
    index = ROOT / "docs/internals/contributing.md"
    assert [page.name for page in INTERNALS if page != index and f"({page.name})" not in index.read_text()] == []


def test_the_code_names_pages_that_exist():
    files = [each for folder in ("src", "examples", ".ci") for each in (ROOT / folder).rglob("*")]
    files = [each for each in files if each.is_file() and each.suffix != ".pyc"]
    named = {page for each in files for page in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md", each.read_bytes())}
    assert named
    assert [page for page in named if not (ROOT / page.decode()).exists()] == []


def test_the_changelog_begins_with_the_packages_version():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
