"""The `doctor` command: what is installed and configured. It names a key's variable, never its value."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import distributions, requires
from typing import Annotated, Any
from urllib.parse import urlsplit

from cyclopts import Parameter

from turnbuckle._install import how_to_install
from turnbuckle._version import __version__
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._options import JsonOption, Where
from turnbuckle.cli._runtimes import known
from turnbuckle.cli._terminal import exact, say, write, write_json
from turnbuckle.exceptions import TurnbuckleError, UserError
from turnbuckle.llm._providers import CLOUDS, PROVIDERS, Provider
from turnbuckle.llm._refs import default_model_ref
from turnbuckle.runtime._selection import Selected
from turnbuckle.runtime.clis._runtime import CliRuntime
from turnbuckle.store import SQLiteStore

_REQUIREMENT = re.compile(r"""([\w.-]+).*; *extra == ['"]([\w-]+)['"]""")
_VERSION_TIMEOUT = 30


def doctor(
    *names: str,
    probe: Annotated[bool, Parameter(help="Run the conformance suite, offline and with no key.")] = False,
    model: Annotated[
        str | None, Parameter(help="Check this model instead, with real requests that cost a few cents.")
    ] = None,
    json: JsonOption = False,
) -> int:
    """Show what is installed and configured. Fails only if a probe or a model's check does.

    Args:
        names: Only these runtimes. By default all are shown, and the installed agent CLIs are probed.
    """
    if model is not None:
        if names or probe:
            raise UserError(
                "--model checks a model, not a runtime. Run `turnbuckle doctor --probe` by itself."
            )
        from turnbuckle.cli._live_check import check_model

        return check_model(model, json=json)
    runtimes = list(known(names))
    facts: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "default_model": _default_model(),
        "store": _store(),
        "extras": _extras(),
        "providers": {provider.id: _provider(provider) for provider in PROVIDERS.values()},
        "runtimes": {runtime.id: _runtime(runtime) for runtime in runtimes},
    }
    if not json:
        write("".join(f"{exact(line)}\n" for line in _lines(facts)))
    installed = [runtime.id for runtime in runtimes if facts["runtimes"][runtime.id].get("path")]
    reports = []
    if probe:
        from turnbuckle.testing import check_runtime

        if not (names or installed):
            say("No agent CLI is installed, so none was probed. To probe another runtime, name it.")
        for name in names or installed:
            say(f"Probing {name}. This may take a minute or two.")
            reports.append(check_runtime(name))
            if not json:
                write(f"\n{reports[-1]}\n")
        facts["probes"] = [report.to_dict() for report in reports]
    if json:
        write_json(facts)
    return FAILED if any(report.probes("failed") for report in reports) else 0


def _default_model() -> str | None:
    try:
        return default_model_ref()
    except UserError:
        return None


def _extras() -> dict[str, bool]:
    """Whether all the packages of each extra are installed."""
    extras: dict[str, bool] = {}
    for requirement in requires("turnbuckle") or ():
        if (found := _REQUIREMENT.match(requirement)) and found[2] != "all":
            extras[found[2]] = extras.get(found[2], True) and any(distributions(name=found[1]))
    return extras


def _store() -> str:
    try:
        store = Where.choose(None).store
    except TurnbuckleError as error:
        return f"TURNBUCKLE_STORE cannot be used. {error}"
    return str(store.path) if isinstance(store, SQLiteStore) else f"{type(store).__name__} (TURNBUCKLE_STORE)"


def _provider(provider: Provider) -> dict[str, str | None]:
    key, address = (
        next((name for name in names if os.environ.get(name, "").strip()), None)
        for names in (provider.key_variables, provider.address_variables)
    )
    return {"key_variable": key, "address_variable": address, "host": _host(provider.configured_address())}


def _host(address: str) -> str | None:
    """Return only an address's host and port, or None if it is invalid. The rest may hold a key."""
    try:
        parts = urlsplit(address)
        port = f":{parts.port}" if parts.port else ""
    except ValueError:
        return None
    return f"{parts.hostname}{port}" if parts.hostname and "@" not in parts.path else None


def _runtime(selected: Selected) -> dict[str, str | None]:
    facts, runtime = {"problem": selected.problem({})}, selected.runtime
    if isinstance(runtime, CliRuntime) and not facts["problem"] and (path := shutil.which(runtime.program)):
        facts |= {"path": path, "version": _version_of(path), "tested": runtime.conversation.tested_version}
    return facts


def _version_of(program: str) -> str | None:
    with tempfile.TemporaryDirectory(prefix="turnbuckle-", ignore_cleanup_errors=True) as home:
        try:
            said = subprocess.run(
                [os.path.abspath(program), "--version"],  # noqa: PTH100 (a link's name may matter to it)
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=home,
                env={"PATH": os.environ.get("PATH", os.defpath), "HOME": home, "DO_NOT_TRACK": "1"},
                timeout=_VERSION_TIMEOUT,
                check=True,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return None
    found = re.search(rb"\d+\.\d+\.\d+", said)
    return found[0].decode() if found else None


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"Turnbuckle {facts['version']} on Python {facts['python']}"
    model = facts["default_model"] or "none: set TURNBUCKLE_MODEL or a key, or add the local extra"
    yield f"Default model  {model}"
    yield f"Store          {facts['store']}"
    sections = {
        "Extras": {
            extra: "installed" if found else f"missing: {how_to_install(extra)}"
            for extra, found in facts["extras"].items()
        },
        "Providers": {name: _provider_line(name, provider) for name, provider in facts["providers"].items()},
        "Runtimes": {name: _runtime_line(runtime) for name, runtime in facts["runtimes"].items()},
    }
    for heading, lines in sections.items():
        yield from ("", heading)
        yield from (f"  {name:<15} {line}" for name, line in lines.items())


def _provider_line(name: str, provider: dict[str, str | None]) -> str:
    no_key = "no key (can use your cloud login)" if name in CLOUDS else "no key"
    key = f"key in {provider['key_variable']}" if provider["key_variable"] else no_key
    if not provider["address_variable"]:
        return key
    return f"{key}, at {provider['host'] or 'the address'} from {provider['address_variable']}"


def _runtime_line(runtime: dict[str, str | None]) -> str:
    if "path" not in runtime:
        return runtime["problem"] or "ready"
    if not runtime["version"]:
        return f"{runtime['path']} does not answer --version. Reinstall it."
    untested = f" (tested on {runtime['tested']}; check it with --probe)" * (
        runtime["version"] != runtime["tested"]
    )
    return f"{runtime['version']} at {runtime['path']}{untested}"
