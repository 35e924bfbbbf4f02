"""The source imports only packages that it declares, and uses them through their public names."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import distribution
from importlib.metadata import packages_distributions as top_level_modules
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Named tuples' methods, os._exit, and the only way to give pydantic the names of local types.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_make", "_replace", "_types_namespace"}

pytestmark = pytest.mark.slow


@cache
def nodes():
    files = sorted((ROOT / "src").rglob("*.py"))
    return [
        (file.relative_to(ROOT), node) for file in files for node in ast.walk(ast.parse(file.read_bytes()))
    ]


def outside_imports():
    for file, node in nodes():
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (start + alias.name for alias in node.names):
                if name.partition(".")[0] not in ("turnbuckle", "__future__"):
                    yield file, name


def normalized(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


@cache
def files_of(package):
    return {re.sub(r"(/__init__)?\.[^/]*$", "", str(file)) for file in distribution(package).files}


def providers_of(name, candidates):
    """The distributions that hold the module. Several may share a top-level name, such as `google`."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        if found := {package for package in candidates if "/".join(parts[:length]) in files_of(package)}:
            return set(map(normalized, found))
    return set()


def test_every_package_that_the_source_imports_is_declared():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, frameworks = settings["project"], set(settings["dependency-groups"]["frameworks"])
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {normalized(requirement) for requirements in lists for requirement in requirements}
    installed = top_level_modules()
    undeclared = {
        f"{file}: {name}"
        for file, name in outside_imports()
        if (top := name.partition(".")[0]) not in sys.stdlib_module_names
        and declared.isdisjoint(providers := providers_of(name, installed.get(top, ())))
        and not (file.parent.name == "adapters" and providers & frameworks)
    }
    assert not undeclared, "\n".join(sorted(undeclared))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def test_no_private_name_of_a_library_is_imported():
    assert not [
        f"{file}: {name}" for file, name in outside_imports() if any(map(is_private, name.split(".")))
    ]


def test_every_private_attribute_and_keyword_that_the_source_uses_is_its_own():
    own = set()
    for _, node in nodes():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.arg):
            own.add(node.arg)
        elif (
            isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "update"
        ):  # vars(x).update(_a=1)
            own.update(keyword.arg for keyword in node.keywords)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.add(node.id if isinstance(node, ast.Name) else node.attr)
    read = {(file, node.attr) for file, node in nodes() if isinstance(node, ast.Attribute)}
    read |= {(file, node.arg) for file, node in nodes() if isinstance(node, ast.keyword) and node.arg}
    assert not [f"{file}: {name}" for file, name in sorted(read) if is_private(name) and name not in own]
