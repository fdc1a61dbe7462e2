"""What the manual links to and quotes exists."""

import ast
import re

import pytest

from ..processes import ROOT
from .pages import PAGES, anchor_of, prose_of


def links_of(page):
    return re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [anchor_of(heading) for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target.stem), f"{file}#{anchor}"


def test_the_readme_lists_every_page_and_example():
    linked = {ROOT / file for file, _ in links_of("README")}
    examples = {path for path in (ROOT / "examples").glob("*.py") if "__main__" in path.read_text()}
    assert {*PAGES.values(), *examples} - linked == {PAGES["README"]}


def strings_of_the_package():
    for path in (ROOT / "rollout").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_troubleshooting_quotes_real_messages():
    tables = re.findall(r"^\| Message \|.*\n(?:\|.*\n)+", prose_of("troubleshooting"), re.MULTILINE)
    quotes = re.findall(r"^\| `([^`]+)` \|", "".join(tables), re.MULTILINE)
    strings = "\n".join(strings_of_the_package())
    assert quotes and [quote for quote in quotes if quote not in strings] == []
