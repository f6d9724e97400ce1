"""Rules for the shape of the source, beside the order of packages that import-linter checks."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def sources():
    """The text of each module, by its dotted name."""
    paths = sorted((ROOT / "scalegnn").rglob("*.py"))
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    return {name: path.read_text() for name, path in zip(names, paths, strict=True)}


def package_of(module):
    return module.split(".")[:2][-1]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def imports(text):
    """(module, name), wherever the statement stands: in a function and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ((node.module, alias.name) for alias in node.names)


def defined_names(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_attributes(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from (one.value for one in node.args[1:2] if isinstance(one, ast.Constant))


def foreign_private_names(sources):
    """A private attribute that no package of ours defines belongs to a library."""
    owners, found = {}, set()
    for module, text in sources.items():
        for name in defined_names(text):
            owners.setdefault(name, set()).add(package_of(module))
    for module, text in sources.items():
        package = package_of(module)
        found |= {(module, name) for name in used_attributes(text) if package not in owners.get(name, {package})}
        found |= {(module, name) for home, name in imports(text) if home in sources and package_of(home) != package}
    return sorted((module, name) for module, name in found if is_private(name))


def import_circle(sources):
    needs = {
        module: {f"{home}.{name}" if f"{home}.{name}" in sources else home for home, name in imports(text)}
        for module, text in sources.items()
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_package_uses_the_private_names_of_another(sources):
    assert foreign_private_names(sources) == []


def test_no_files_import_each_other_in_a_circle(sources):
    assert import_circle(sources) is None


def test_the_import_contract_has_no_exception():
    assert "ignore_imports" not in (ROOT / "pyproject.toml").read_text()


def test_any_is_on_at_most_one_line_in_150(sources):
    lines = [line for text in sources.values() for line in text.splitlines()]
    assert 150 * sum(bool(re.search(r"\bAny\b", line)) for line in lines) <= len(lines)


@pytest.mark.parametrize("use", ["graph._rows", "getattr(graph, '_rows')", "from scalegnn.graph.data import _rows"])
def test_a_private_name_is_found(use):
    owner = {"scalegnn.graph.data": "def keep(self):\n    self._rows = 1"}
    assert foreign_private_names(owner | {"scalegnn.engine.run": use}) == [("scalegnn.engine.run", "_rows")]
    assert foreign_private_names(owner | {"scalegnn.graph.other": use}) == []


def test_a_circle_through_a_function_is_found():
    sources = {"scalegnn.a": "from scalegnn import b", "scalegnn.b": "def late():\n    from scalegnn.a import thing"}
    assert set(import_circle(sources)) == set(sources)
