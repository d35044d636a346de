"""Writes twinmem/_core.pyi from the extension module that Python imports. See `make stubs`."""

import ast
import enum
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11_stubgen

from twinmem import _core

STUB = Path(__file__).parents[1] / "bindings" / "python" / "twinmem" / "_core.pyi"
HEADER = (
    "# Written by `make stubs`.\n"
    '# mypy: disable-error-code="assignment, no-untyped-def, override, type-arg"\n'
)


class Tidy(ast.NodeTransformer):
    """Leaves out what says nothing, and gives enumerations the form that type checkers know."""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        bound = getattr(_core, node.name, None)
        if isinstance(bound, enum.EnumMeta):
            members: dict[str, enum.Enum] = dict(bound.__members__)
            lines = [f"{name} = {member.value!r}" for name, member in members.items()]
            node.body = ast.parse("\n".join(lines)).body
        else:
            self.generic_visit(node)
        node.body = node.body or [ast.Expr(ast.Constant(...))]
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef | None:
        return None if node.name == "__repr__" else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AnnAssign | None:
        return None if ast.unparse(node.target) == "__all__" else node


def generate() -> str:
    """The stub, not yet formatted."""
    with tempfile.TemporaryDirectory() as folder:
        pybind11_stubgen.main(["twinmem._core", "--exit-code", "--output-dir", folder])
        tree = ast.parse((Path(folder) / "twinmem" / "_core.pyi").read_text(encoding="utf-8"))
    return HEADER + ast.unparse(Tidy().visit(tree))


if __name__ == "__main__":
    STUB.write_text(generate(), encoding="utf-8")
    for command in (["check", "--fix-only", "--select", "F401,I"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", STUB], check=True)
