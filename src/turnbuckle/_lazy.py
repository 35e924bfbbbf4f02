"""Lets a package name its exports without importing them until they are used."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NoReturn


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__`. `homes` maps each module to the names that live in it, separated by spaces."""
    modules = {name: module for module, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in modules:
            refuse_import(package, name)
        value = getattr(import_module(modules[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return load


def refuse_import(package: str, name: str) -> NoReturn:
    if name[:1].isupper():  # Python also asks about each submodule before it imports it.
        from turnbuckle._ported import IMPORTS

        if name in IMPORTS:  # `from ... import` would drop the message of an AttributeError.
            raise ImportError(f"{package} has no {name}. {IMPORTS[name]}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
