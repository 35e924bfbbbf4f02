"""Runtimes by name. Each is imported when it is first named."""

from __future__ import annotations

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from turnbuckle.exceptions import UserError

ENTRY_POINT_GROUP = "turnbuckle.runtimes"

_BUILT_IN = {
    "native": "turnbuckle.runtime._native:NativeRuntime",
    "plugin-harness": "turnbuckle.runtime.example_harness:PluginHarnessRuntime",
}
_ALIASES = {
    "praisonai": "native",
    "turnbuckle": "native",
    "plugin": "plugin-harness",
    "harness": "plugin-harness",
    "reduced": "plugin-harness",
}

_registered: dict[str, Callable[[], Any]] = {}
_made: dict[str, Any] = {}


def register_runtime(name: str, runtime: Any) -> None:
    """Make `runtime=name` work. `runtime` is a runtime, or a class or function that makes one."""
    name = canonical(name)
    if name in _BUILT_IN:
        raise UserError(f"{name!r} is a built-in runtime. Register yours under another name.")
    is_factory = isinstance(runtime, type) or not (
        hasattr(runtime, "run_turn") or hasattr(runtime, "execute")
    )
    _registered[name] = runtime if is_factory else lambda: runtime
    _made.pop(name, None)


def runtime_names() -> list[str]:
    """The built-in, registered and installed runtimes, without their aliases."""
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *_installed()]))


def canonical(name: str) -> str:
    name = name.strip().lower().replace("_", "-")
    return _ALIASES.get(name, name)


def find_runtime(name: str) -> Any:
    """The runtime with this canonical name, or None."""
    if name not in _made:
        if name in _BUILT_IN:
            _made[name] = resolve_name(_BUILT_IN[name])()
        elif name in _registered:
            _made[name] = _registered[name]()
        elif entry_point := _installed().get(name):
            _made[name] = entry_point.load()()
    return _made.get(name)


def _installed() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {canonical(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
