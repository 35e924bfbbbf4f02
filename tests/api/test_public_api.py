"""Pins the public API. docs/api.md is generated from it, so any change to the API shows up there.

To accept a change: TURNBUCKLE_TEST_REWRITE=1 scripts/test tests/api
"""

import inspect
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

import turnbuckle

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
INNER = ("turnbuckle.cli", "turnbuckle.hooks", "turnbuckle.host", "turnbuckle.turn")
INTRODUCTION = """# API reference

Every public name, by module. Anything else may change; see [Compatibility](compatibility.md). Each
name is described once, under the module nearest to its definition, and `help()` has the rest. `=` marks
a parameter that has a default.
"""


def public_modules():
    found = (info.name for info in pkgutil.walk_packages(turnbuckle.__path__, "turnbuckle."))
    names = [name for name in found if "._" not in name and not name.startswith(INNER)]
    modules = [turnbuckle, *map(import_module, sorted(names))]
    return [module for module in modules if hasattr(module, "__all__")]


def is_ours(value):
    is_definition = inspect.isclass(value) or inspect.isfunction(value)
    return is_definition and value.__module__.startswith("turnbuckle") and not hasattr(value, "__origin__")


def parameters(value):
    """Names only, with `=` for those that have a default."""
    if inspect.isclass(value):
        constructor = getattr(value.__init__, "__module__", "") or ""
        has_fields = hasattr(value, "__struct_fields__")
        if getattr(value, "_is_protocol", False) or not (has_fields or constructor.startswith("turnbuckle")):
            return ""
        if not has_fields:
            value = partial(value.__init__, None)
    shown, starred = [], False
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            shown.append("*")
        starred = starred or parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        shown.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"({', '.join(shown)})"


def summary(value):
    own = value.__dict__.get("__doc__") if inspect.isclass(value) else value.__doc__
    if not own or own.startswith(f"{value.__name__}("):
        return ""
    return ": " + " ".join(inspect.cleandoc(own).partition("\n\n")[0].split())


def reference():
    modules = public_modules()

    def home(name, value):
        exporters = [m for m in modules if name in m.__all__ and getattr(m, name) is value]
        defined = getattr(value, "__module__", "")
        return max(exporters, key=lambda m: (m is not turnbuckle, defined.startswith(m.__name__), m.__name__))

    sections = [INTRODUCTION]
    for module in modules:
        values = {name: getattr(module, name) for name in sorted(module.__all__)}
        here = {
            name: value for name, value in values.items() if is_ours(value) and home(name, value) is module
        }
        sections.append(f"## {module.__name__}\n")
        if here:
            sections.append("".join(f"- `{name}{parameters(v)}`{summary(v)}\n" for name, v in here.items()))
        if others := [f"`{name}`" for name in values if name not in here]:
            sections.append(f"{'Also' if here else 'Exports'}: {', '.join(others)}.\n")
    return "\n".join(sections)


@pytest.mark.slow
def test_the_public_api_is_the_one_in_the_reference():
    if os.environ.get("TURNBUCKLE_TEST_REWRITE"):
        PAGE.write_text(reference(), encoding="utf-8")
    assert reference() == PAGE.read_text(encoding="utf-8")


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
