"""Runtimes by name. Each is imported when it is first named."""

from __future__ import annotations

import sys
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

from turnbuckle.exceptions import RuntimeUnavailableError, UserError

ENTRY_POINT_GROUP = "turnbuckle.runtimes"

_BUILT_IN = {
    "native": "turnbuckle.runtime._native:NativeRuntime",
    "claude-code": "turnbuckle.runtime.clis._claude:ClaudeCode",
    "codex": "turnbuckle.runtime.clis._codex:Codex",
    "gemini-cli": "turnbuckle.runtime.clis._gemini:GeminiCli",
    "acp": "turnbuckle.runtime.clis._acp:Acp",
    "plugin-harness": "turnbuckle.runtime.example_harness:PluginHarnessRuntime",
    "claude": "turnbuckle.runtime._handoff:claude",
    "gemini": "turnbuckle.runtime._handoff:gemini",
    "fixture": "turnbuckle.runtime._fixture:FixtureRuntime",
}
_ALIASES = {
    "praisonai": "native",
    "turnbuckle": "native",
    "plugin": "plugin-harness",
    "harness": "plugin-harness",
    "reduced": "plugin-harness",
}

_registered: dict[str, Any] = {}
_made: dict[str, Any] = {}


def register_runtime(name: str, runtime: Any) -> None:
    """Make `runtime=name` work. `runtime` is a runtime, or a class or function that makes one."""
    name = canonical(name)
    if name in _BUILT_IN:
        raise UserError(f"{name!r} is a built-in runtime. Register yours under another name.")
    if not (_is_runtime(runtime) or callable(runtime)):
        raise UserError(
            f"A runtime has run_turn(context) or execute(prompt), and {runtime!r:.80} has neither."
        )
    _registered[name] = runtime
    _made.pop(name, None)


def runtime_names() -> list[str]:
    """The built-in, registered and installed runtimes, without their aliases."""
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *_installed(tuple(sys.path))]))


def canonical(name: str) -> str:
    name = name.strip().lower().replace("_", "-")
    return _ALIASES.get(name, name)


def find_runtime(name: str) -> Any:
    """The runtime with this canonical name, or None."""
    if name not in _made:
        if name in _BUILT_IN:
            _made[name] = resolve_name(_BUILT_IN[name])()
        elif name in _registered:
            _made[name] = _instance(_registered[name])
        elif entry_point := _installed(tuple(sys.path)).get(name):
            try:
                _made[name] = _instance(entry_point.load())
            except Exception as error:
                # The runtime's matrix is unknown, so falling back could allow more than it would.
                raise RuntimeUnavailableError(
                    f"The runtime plugin {name!r} ({entry_point.value}) failed to load: {error!r:.300}. "
                    "Repair or uninstall it."
                ) from error
    return _made.get(name)


def _is_runtime(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "run_turn") or hasattr(value, "execute"))


def _instance(value: Any) -> Any:
    return value if _is_runtime(value) else value()


@lru_cache(maxsize=1)
def _installed(_path: tuple[str, ...]) -> dict[str, Any]:
    """Return the installed runtime plugins.

    Scanning every package is slow, so it is cached by import path.
    """
    from importlib.metadata import entry_points

    return {canonical(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
