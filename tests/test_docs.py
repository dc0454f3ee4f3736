"""The manual has its pages, and no link in it leads nowhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    "architecture",
    "backends",
    "benchmarks",
    "cluster",
    "drafting",
    "extending",
    "formats",
    "glossary",
    "memory",
    "models",
    "python",
    "serving",
    "usage",
]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_has_its_pages():
    assert sorted(path.stem for path in (ROOT / "docs").rglob("*.md")) == PAGES


@pytest.mark.parametrize("name", ["README.md", *(f"docs/{page}.md" for page in PAGES)])
def test_every_relative_link_resolves(name):
    page = ROOT / name
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert links
    assert [link for link in links if not resolves(page, link)] == []
