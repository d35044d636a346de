"""Runs the manual's Python code, and checks its links and that the references are whole.

The blocks of a page run in order, in one namespace. A comment that starts with the line
`<!-- setup` holds code that runs but is not shown. A block right below `<!-- not run: REASON -->`
is only compiled.
"""

import re
from pathlib import Path

import pytest

import twinmem

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
CODE = re.compile(
    r"^(?P<unrun><!-- not run: .+? -->\n+)?```python\n(?P<shown>(?s:.*?))^```$"
    r"|^<!-- setup\n(?P<hidden>(?s:.*?))^-->$",
    re.MULTILINE,
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```$", "", read(page), flags=re.MULTILINE | re.DOTALL)


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(read(page))], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"__name__": "__main__"}
    blocks = list(CODE.finditer(text))
    assert sum(block["shown"] is not None for block in blocks) == text.count("```python")
    for block in blocks:
        part = "hidden" if block["shown"] is None else "shown"
        # Blank lines in front give a traceback the page's line numbers.
        code = compile("\n" * text.count("\n", 0, block.start(part)) + block[part], page, "exec")
        if not block["unrun"]:
            exec(code, namespace)
    for value in namespace.values():
        if isinstance(value, twinmem.Runtime):
            value.close()


@each_page
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]+))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_c_function_is_in_the_reference():
    names = set(re.findall(r"(twinmem_\w+)\(", read(ROOT / "bindings" / "c" / "manager.h")))
    assert not names - words_in_code(prose(DOCS / "c.md"))
