"""Running the probes, each with a scripted API, a home folder and an environment of its own."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from turnbuckle._sync import run_sync
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities import AbstractCapability
from turnbuckle.config import RuntimeCapability, RuntimeConfig
from turnbuckle.exceptions import CapabilityValidationError, MissingExtraError, TurnbuckleWarning, UserError
from turnbuckle.runtime._builder import check, reference_to
from turnbuckle.runtime._selection import RuntimeChoice, RuntimeParam, Selected, normalise, select
from turnbuckle.testing._scripted_api import ScriptedAPI
from turnbuckle.testing.conformance import _features, _promises
from turnbuckle.testing.conformance._bench import Bench, Disproved, NotApplicable, expect, mode_of
from turnbuckle.testing.conformance._report import ConformanceReport, ProbeResult, Status

_WITH_TOOLS = ("gate", "hooks", "approval", "crash", "deferred_tools")
_ALWAYS = ("own_tools", "history", "typed_output", "prompt_is_text", "usage", "cancellation", "errors")
_PROBES: dict[str, Callable[[Bench], Awaitable[None]]] = {
    **{feature.value: getattr(_features, feature) for feature in RuntimeCapability},
    **{name: getattr(_promises, name) for name in (*_WITH_TOOLS, *_ALWAYS)},
}
PROBES = tuple(_PROBES)
"""The twelve features, then the promises."""

_MODELS = ("anthropic:claude-sonnet-4-5", "openai-responses:gpt-5.5", "google:gemini-2.5-pro")
_KEPT = ("PATH", "LANG", "LC_ALL", "TMPDIR", "TEMP", "PYTHONPATH", "SYSTEMROOT", "PATHEXT", "COMSPEC")


def check_runtime(
    runtime: RuntimeParam, *, probes: Iterable[str] = PROBES, model: str | None = None, timeout: float = 120
) -> ConformanceReport:
    """Check that `runtime` does what it declares and keeps the host's promises.

    It may be in any form that `Agent` takes.

    The runtime must find its model's API by the vendors' usual variables. While a probe runs, those are all
    that `os.environ` holds beside `PATH` and a throw-away `HOME`, so run nothing else in the process
    meanwhile. They are also in `runtime_metadata["env"]`. `model` defaults to the first of three that the
    runtime accepts. `timeout` is for each probe.

    Raises `RuntimeUnavailableError` if the runtime cannot start.
    """
    names = [probes] if isinstance(probes, str) else list(probes)
    if unknown := [name for name in names if name not in _PROBES]:
        raise UserError(f"There is no probe {unknown[0]!r}. {did_you_mean(unknown[0], PROBES)}")
    choice = normalise(runtime)
    if isinstance(choice, RuntimeConfig):  # otherwise a fallback would test the native runtime instead
        choice = dataclasses.replace(choice, fallback_allowed=False)
    selected = select(choice, reference_to(model)).or_fallback(choice, model, None)
    if mode_of(selected) == "fixture":
        raise UserError(f"The runtime {selected.id!r} asks no model, so the suite cannot script it.")
    model = model or _served_by(selected)
    return ConformanceReport(
        selected.id, tuple(_run(name, choice, selected, model, timeout) for name in names)
    )


def _served_by(selected: Selected) -> str:
    for model in _MODELS:
        try:
            check(selected, {}, reference_to(model), ())
        except UserError:
            continue
        return model
    raise UserError(f"The runtime {selected.id!r} serves none of {', '.join(_MODELS)}. Pass model=.")


def _run(name: str, choice: RuntimeChoice, selected: Selected, model: str, timeout: float) -> ProbeResult:
    began, detail = time.perf_counter(), ""
    status: Status
    try:
        with _apart() as (api, folder):
            status = run_sync(_probe(name, Bench(choice, selected, model, api, folder, timeout / 4), timeout))
    except NotApplicable as reason:
        status, detail = "not applicable", str(reason)
    except MissingExtraError as error:
        status, detail = "not run", str(error)
    except Exception as error:
        status, detail = "failed", _explained(error)
    return ProbeResult(name, status, detail, round(time.perf_counter() - began, 2))


def _explained(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _explained(error.exceptions[0])
    return str(error) if isinstance(error, Disproved) else f"{type(error).__name__}: {error!s:.500}"


@contextmanager
def _apart() -> Iterator[tuple[ScriptedAPI, Path]]:
    with (
        tempfile.TemporaryDirectory(prefix="turnbuckle-probe-", ignore_cleanup_errors=True) as home,
        ScriptedAPI([]) as api,
        warnings.catch_warnings(action="ignore", category=TurnbuckleWarning),
    ):
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        own = {"HOME": home, "USERPROFILE": home, "DO_NOT_TRACK": "1"}
        with patch.dict(os.environ, {**kept, **api.env, **own}, clear=True):
            yield api, Path(home)


async def _probe(name: str, bench: Bench, timeout: float) -> Status:
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            if name in _WITH_TOOLS and not bench.has_tools:
                raise NotApplicable("It has no tools.")
            if name in _WITH_TOOLS + _ALWAYS or name in bench.features:
                await _PROBES[name](bench)
                return "passed"
            await _expect_refusal(RuntimeCapability(name), bench)
            return "refused"
    except TimeoutError:
        if deadline.expired():
            raise Disproved(f"It did not finish within {timeout:g} s.") from None
        raise
    finally:
        await bench.close()


class _Needing(AbstractCapability[Any]):
    """A capability that does nothing but require one feature."""

    def __init__(self, feature: RuntimeCapability) -> None:
        super().__init__()
        self._feature = feature

    def get_required_features(self) -> list[RuntimeCapability]:
        return [self._feature]


async def _expect_refusal(feature: RuntimeCapability, bench: Bench) -> None:
    try:
        await bench.run(bench.agent(capabilities=[_Needing(feature)]))
    except CapabilityValidationError:
        expect(not bench.api.requests, "It was refused only after the model had been asked.")
    else:
        raise Disproved("It is not declared, yet a turn that needs it ran.")
