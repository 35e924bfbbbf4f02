"""Pins the public API. docs/api.md is generated from it, so any change to the API shows up there.

To accept a change: TURNBUCKLE_TEST_REWRITE=1 scripts/test tests/api
"""

import inspect
import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import griffe
import pytest

from tests.api.reference import definition, members, public_modules, public_paths, reference

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.mark.slow
def test_the_public_api_is_the_one_in_the_reference():
    if os.environ.get("TURNBUCKLE_TEST_REWRITE"):
        PAGE.write_text(reference(), encoding="utf-8")
    assert reference() == PAGE.read_text(encoding="utf-8")


def types_named_by(item):
    """The dotted paths of the names in its annotations, or in its value if it is an alias of a type."""
    if item.is_class:
        return [path for member in members(item) for path in types_named_by(member)]
    if item.is_function:
        annotations = [item.returns, *(parameter.annotation for parameter in item.parameters)]
    else:
        is_alias = item.parent.is_module and "TypeAlias" in str(item.annotation or "TypeAlias")
        annotations = [item.value if is_alias else item.annotation]
    parts = [part for a in annotations if isinstance(a, griffe.Expr) for part in a.iterate(flat=True)]
    return [part.canonical_path for part in parts if isinstance(part, griffe.ExprName)]


@pytest.mark.slow
def test_a_users_own_store_or_runtime_can_import_every_type_that_it_is_given():
    stores = [definition(f"turnbuckle.store.{name}") for name in public_modules()["turnbuckle.store"]]
    protocols = [item for item in stores if item.is_class and "Protocol" in map(str, item.bases)]
    runtimes = [definition(f"turnbuckle.runtime.{n}") for n in ("Runtime", "Host", "PreparedTurnContext")]
    assert len(protocols) >= 8
    named = {path for item in protocols + runtimes for path in types_named_by(item)}
    ours = {definition(path).path for path in named if path.startswith("turnbuckle.")}
    assert sorted(ours - public_paths()) == []


@pytest.mark.parametrize("package", ["", "agent", "capabilities", "runtime", "store"])
def test_type_checkers_see_the_same_exports_as_programs(package):
    module = import_module(f"turnbuckle.{package}".rstrip("."))
    for_checkers = inspect.getsource(module).partition("if TYPE_CHECKING:")[2].partition("\nelse:")[0]
    imported = re.findall(r"\w+", re.sub(r"from \S+ import", "", for_checkers))
    assert sorted(imported) == sorted(module.__all__)


@pytest.mark.slow
def test_the_version_is_the_projects_and_is_read_only_when_asked_for():
    program = """
import sys, turnbuckle
turnbuckle.Agent("test").run_sync("hi")
print("turnbuckle._version" in sys.modules, turnbuckle.__version__)
"""
    project = tomllib.loads((PAGE.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["False", project["version"]]
