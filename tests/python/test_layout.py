"""The rules of docs/architecture.md about what may depend on what."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "bindings" / "python" / "twinmem"
LAYERS = ["stateful_tensor", "tracer", "placement", "runtime", "bindings"]
CPP = {
    path.relative_to(ROOT): path.read_text(encoding="utf-8")
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*")
    if path.suffix in (".h", ".cpp", ".cu")
}
PYTHON = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in PACKAGE.rglob("*.py")
}


def includes(path):
    names = re.findall(r"#include <twinmem/(.+)>", CPP[path])
    return [Path("bindings", name) if name.startswith("c/") else Path(name) for name in names]


def test_each_folder_depends_only_on_those_above_it():
    upward = [
        (path, header)
        for path in CPP
        for header in includes(path)
        if LAYERS.index(header.parts[0]) > LAYERS.index(path.parts[0])
    ]
    assert len(CPP) > 200
    assert not upward


def test_placement_sees_no_pytorch_header():
    waiting, seen = [path for path in CPP if path.parts[0] == "placement"], set()
    while waiting:
        seen.add(path := waiting.pop())
        waiting += set(includes(path)) - seen
    assert not [path for path in seen if re.search(r"#include <(ATen|c10|torch)/", CPP[path])]


def test_no_two_private_headers_define_a_type_of_one_name():
    homes = defaultdict(list)
    # A template's specialisations do not count.
    definition = re.compile(
        r"^(?:struct|class|enum class) (?:TWINMEM_API )?(\w+)\b(?!<)[^;]*?\{", re.M
    )
    for path in (path for path in CPP if "detail" in path.parts and path.suffix == ".h"):
        for name in definition.findall(CPP[path]):
            homes[name].append(path)
    assert "Engine" in homes
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_cpp_uses_pytorchs_internals_only_in_the_torch_folders():
    internal = re.compile(r"unsafeGet|::impl::|Dispatcher::singleton|csrc/autograd|CUDAAllocator\b")
    assert {path.parent.name for path, text in CPP.items() if internal.search(text)} == {"torch"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in PYTHON or name == "twinmem._core" else node.module


def test_the_python_package_has_no_import_cycle():
    graph = {name: set(imports(tree)) & PYTHON.keys() for name, tree in PYTHON.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("twinmem._optim.deferred") < order.index("twinmem._runtime.runtime")


def test_python_uses_pytorchs_private_names_only_in_its_torch_folder():

    owners = (torch.empty(0), torch.empty(0).untyped_storage(), torch.nn.Identity())
    optimizer = torch.optim.SGD([torch.empty(0)])
    private = {
        name for each in (*owners, optimizer) for name in dir(each) if re.match("_[a-z]", name)
    }

    def uses_one(tree):
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        return any(name.startswith("torch.") and "._" in name for name in imports(tree)) or any(
            node.attr in private and ast.unparse(node.value) != "self" for node in attributes
        )

    assert sorted(name for name, tree in PYTHON.items() if uses_one(tree)) == [
        "twinmem._torch.dtensors",
        "twinmem._torch.fsdp",
        "twinmem._torch.internals",
        "twinmem._torch.patches",
    ]
