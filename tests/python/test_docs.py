"""Runs the manual's Python code, and checks its links and that the references are whole.

The blocks of a page run in order, in one namespace. A comment that starts with the line
`<!-- setup` holds code that runs but is not shown. A block right below `<!-- not run: REASON -->`
is only compiled.
"""

import inspect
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


def public_objects():
    for module in (twinmem, twinmem.optim, twinmem.policies):
        for name in module.__all__:
            yield name, getattr(module, name)


def own_members(cls):
    """The public members that twinmem gave a class, as opposed to Python or PyTorch."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("twinmem")]
    inherited = {name for base in cls.__mro__ if base not in bases for name in vars(base)}
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names - inherited if not name.startswith("_")}


def test_every_public_python_name_is_in_the_reference():
    """A class's members may instead be on the page that its row of the reference links to."""
    reference = prose(DOCS / "python.md")
    listed, missing = words_in_code(reference), []
    for name, value in public_objects():
        if name not in listed:
            missing.append(name)
        if inspect.isclass(value):
            rows = "\n".join(row for row in reference.splitlines() if name in words_in_code(row))
            linked = " ".join(prose(DOCS / page) for page in re.findall(r"\]\(([\w-]+\.md)", rows))
            unlisted = own_members(value) - listed - words_in_code(linked)
            missing += [f"{name}.{member}" for member in sorted(unlisted)]
    assert not missing


def test_every_public_header_is_in_twinmem_h_and_in_the_reference():
    folders = ("stateful_tensor", "tracer", "placement", "runtime")
    headers = {f"{folder}/{h.name}" for folder in folders for h in (ROOT / folder).glob("*.h")}
    reached, waiting = {"placement/plugin.h"}, ["runtime/twinmem.h"]
    while waiting:
        reached.add(header := waiting.pop())
        waiting += set(re.findall(r"#include <twinmem/(.+)>", read(ROOT / header))) - reached
    assert reached == headers
    exported = re.compile(r"^(?:class|struct) TWINMEM_API (\w+)|^TWINMEM_API [^(]*?(\w+)\(", re.M)
    names = {a or b for header in headers for a, b in exported.findall(read(ROOT / header))}
    assert not names - words_in_code(prose(DOCS / "cpp.md"))


def test_every_c_function_is_in_the_reference():
    names = set(re.findall(r"(twinmem_\w+)\(", read(ROOT / "bindings" / "c" / "manager.h")))
    assert not names - words_in_code(prose(DOCS / "c.md"))
