"""The `runtimes` command: what each runtime declares, side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from turnbuckle.cli._options import JsonOption
from turnbuckle.cli._terminal import say, write, write_json, write_table
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import RuntimeUnavailableError
from turnbuckle.runtime import runtime_names
from turnbuckle.runtime._declarations import declarations
from turnbuckle.runtime._selection import Selected

_LEGEND = """
free: needs no grant     ask: a grant, or else an approval
grant: a grant only      -: never
"""


def runtimes(*names: str, json: JsonOption = False) -> None:
    """Show each runtime's features, and the effects that it may have.

    Args:
        names: Only these runtimes.
    """
    declared = [declarations(runtime) for runtime in known(names)]
    if json:
        write_json(declared)
    else:
        write_table(["", *(each["id"] for each in declared)], rows(declared))
        write(_LEGEND)


def known(names: Sequence[str]) -> Iterator[Selected]:
    """Yield the named runtimes, or all of them. A plugin that fails to load is reported and skipped."""
    for name in names or runtime_names():
        try:
            runtime = Selected.named(name)
        except RuntimeUnavailableError as error:
            if names:
                raise
            say(f"warning: {error}", "yellow")
            continue
        if runtime.runtime is None:
            raise RuntimeUnavailableError(f"The runtime {name!r} is unavailable. {runtime.problem({})}")
        yield runtime


def rows(declared: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
    for feature in RuntimeCapability:
        yield [feature.value, *("yes" if feature in each["features"] else "-" for each in declared)]
    effects = dict.fromkeys(effect for each in declared for effect in each["effects"])
    for effect in effects:
        yield [effect, *(each["effects"].get(effect, each["other_effects"]) for each in declared)]
    yield ["other effects", *(each["other_effects"] for each in declared)]
    yield ["trust", *(each["matrix"]["trust"]["level"] for each in declared)]
