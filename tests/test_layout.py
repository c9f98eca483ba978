"""Imports run one way, and what is delicate is written in one place."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import triton_ascend_port

ROOT = Path(triton_ascend_port.__file__).parent
FILES = {str(path.relative_to(ROOT)): path for path in sorted(ROOT.glob("*/**/*.py"))}

# A package may import those of a lower layer.
LAYERS = [
    {"runtime"},
    {"symmetric", "gemm"},
    {"sparse", "attention"},
    {"dispatch", "collectives"},
    {"npu", "nn"},
    {"integrations"},
    {"reference"},
    {"demos"},
]
LAYER_OF = {package: level for level, packages in enumerate(LAYERS) for package in packages}


def imported_modules(name):
    package = ".".join((ROOT.name, *Path(name).parent.parts))
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for name in FILES:
        home = Path(name).parts[0]
        for module in imported_modules(name):
            top, target, *_ = [*module.split("."), ""]
            if top == ROOT.name and target != home and home != "demos":
                assert home != "reference", f"{name} imports {module}"
                assert LAYER_OF[target] < LAYER_OF[home], f"{name} imports {module}"


@pytest.mark.parametrize(
    ("pattern", "home"), [(r"triton\.(_C|runtime|compiler|backends)\b", "runtime/"), (r'scope="sys"', "symmetric/")]
)
def test_one_package_holds(pattern, home):
    users = [name for name, path in FILES.items() if re.search(pattern, path.read_text())]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


def test_every_public_name_has_a_docstring():
    from triton_ascend_port import npu
    from triton_ascend_port.integrations import transformers

    for module in (triton_ascend_port, triton_ascend_port.nn, npu, transformers):
        for name in module.__all__:
            doc = getattr(module, name).__doc__
            assert doc, f"{module.__name__}.{name}"
            assert not doc.startswith(f"{name}("), f"{module.__name__}.{name} has only a generated docstring"
