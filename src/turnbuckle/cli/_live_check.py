"""Implements `doctor --model`: five small turns on a real model, with output fit for a bug report."""

from __future__ import annotations

import asyncio
import platform
import re
import struct
import time
import warnings
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from turnbuckle._version import __version__
from turnbuckle.agent import Agent
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._terminal import exact, say, write, write_json, write_table
from turnbuckle.exceptions import (
    ModelAPIError,
    TurnbuckleError,
    TurnbuckleWarning,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UserError,
)
from turnbuckle.llm.fallback import as_model
from turnbuckle.messages import (
    BinaryContent,
    Emit,
    MessageList,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    StreamResetEvent,
    TextPart,
    TextPartDelta,
)
from turnbuckle.models import Model, ModelRequestParameters
from turnbuckle.policy._redact import redact_text
from turnbuckle.settings import ModelSettings
from turnbuckle.store import MemoryStore
from turnbuckle.usage import RunUsage, UsageLimits

# The output limit leaves room for a model that thinks first.
_SETTINGS: ModelSettings = {"max_tokens": 2048, "timeout": 180, "max_retries": 1}
_LIMITS = UsageLimits(request_limit=3)
_LONGEST_NOTE = 600
_STOCK = 731  # a number that the model can learn only from the tool
_NO_IMAGES = re.compile(
    r"(?i)(image|vision|multi.?modal).{0,80}(not support|unsupported|only support)"
    r"|(not support|unsupported|not a|cannot be sent).{0,40}(image|vision|multi.?modal)"
)


@dataclass
class Check:
    name: str
    result: Literal["passed", "unsupported", "wrong", "failed", "skipped"]
    seconds: float = 0.0
    note: str = ""


@dataclass
class Person:
    name: str
    age: int


class _WrongAnswer(Exception):
    """The request worked, but the model did not do as it was asked."""


class _Metered(Model):
    """Wraps a model to count its usage, even in a turn that then fails."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.model_name, self.provider, self.runner_id = model.model_name, model.provider, model.runner_id
        self.usage = RunUsage()

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        response = await self._model.request(messages, settings, parameters, emit)
        self.usage.add(response.usage, response.provider_name, response.model_name)
        return response


def check_model(ref: str, *, json: bool) -> int:
    model = _Metered(as_model(ref))
    checks = asyncio.run(_run_checks(model))
    usage, cost = model.usage, model.usage.cost
    report = {
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "model": ref,
        "runner": model.runner_id,
        "checks": [asdict(check) for check in checks],
        "requests": usage.requests,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost": None if cost is None else float(cost),
    }
    if json:
        write_json(report)
    else:
        write("Turnbuckle {version} on Python {python}, {system}\n".format_map(report))
        write(f"Model {exact(ref)}, through {model.runner_id}\n\n")
        rows = [(check.name, check.result, f"{check.seconds:.1f}", check.note) for check in checks]
        write_table(("Check", "Result", "Seconds", "Note"), rows)
        tokens = f"{usage.input_tokens} in, {usage.output_tokens} out"
        price = "" if cost is None else f", about ${cost:.4f}"
        write(f"\nResponses: {usage.requests}. Tokens: {tokens}{price}.\n")
    return FAILED if any(check.result in ("wrong", "failed") for check in checks) else 0


async def _run_checks(model: Model) -> list[Check]:
    checks: list[Check] = []
    for name, attempt in _CHECKS.items():
        if checks and checks[0].result == "failed":
            checks.append(Check(name, "skipped"))
        else:
            say(f"Checking {name}...")
            checks.append(await _run_check(name, attempt, model))
    return checks


async def _run_check(name: str, attempt: Callable[[Model], Awaitable[str]], model: Model) -> Check:
    check, started = Check(name, "passed"), time.monotonic()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", TurnbuckleWarning)
        try:
            note = await attempt(model)
        except (_WrongAnswer, UnexpectedModelBehavior, UsageLimitExceeded) as error:
            check.result, note = "wrong", str(error)
        except TurnbuckleError as error:
            is_refusal = attempt is _image and isinstance(error, ModelAPIError | UserError)
            check.result = "unsupported" if is_refusal and _NO_IMAGES.search(str(error)) else "failed"
            note = f"{type(error).__name__}: {error}"
    # A warning says what had to change for the provider to accept a request, which a bug report needs.
    ours = dict.fromkeys(str(each.message) for each in warned if issubclass(each.category, TurnbuckleWarning))
    notes = (redact_text(text, limit=_LONGEST_NOTE) for text in (note, *ours))
    check.note, check.seconds = " ".join(" ".join(notes).split()), round(time.monotonic() - started, 1)
    return check


def _agent(model: Model, **options: Any) -> Agent[Any, Any]:
    return Agent(model, model_settings=_SETTINGS, store=MemoryStore(), **options)


def _expect(is_right: object, expected: str, answer: object) -> None:
    if not is_right:
        raise _WrongAnswer(f"Expected {expected}, but the model answered {answer!r}.")


async def _text(model: Model) -> str:
    result = await _agent(model).run(
        "What is the capital of France? Answer in one word.", usage_limits=_LIMITS
    )
    _expect("paris" in result.output.lower(), "Paris", result.output)
    return ""


async def _streaming(model: Model) -> str:
    pieces: list[str] = []
    prompt = "Count from 1 to 12 in digits, with commas between them."
    async with _agent(model).run_stream_events(prompt, usage_limits=_LIMITS) as events:
        async for event in events:
            if isinstance(event, StreamResetEvent):
                pieces.clear()
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                pieces.append(event.part.content)
            elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                pieces.append(event.delta.content_delta)
    _expect(re.search(r"10\D+11\D+12", text := "".join(pieces)), "the numbers up to 12", text)
    if (count := len([piece for piece in pieces if piece])) == 1:
        return "The text came in one piece, so the server or a proxy may be holding the stream back."
    return f"The text came in {count} pieces."


async def _tool_call(model: Model) -> str:
    asked: list[str] = []

    def stock(item: str) -> str:
        """Look up how many of an item are in stock."""
        asked.append(item)
        return f"{_STOCK} in stock"

    result = await _agent(model, tools=[stock]).run("How many bolts are in stock?", usage_limits=_LIMITS)
    _expect(asked, "a call of the tool", result.output)
    _expect(str(_STOCK) in result.output, f"the tool's result, {_STOCK}", result.output)
    return ""


async def _typed_output(model: Model) -> str:
    prompt = "Give the name and age of the person in this sentence: Ann is 34 years old."
    result = await _agent(model, output_type=Person).run(prompt, usage_limits=_LIMITS)
    _expect(result.output == Person("Ann", 34), "Ann, aged 34", result.output)
    return ""


async def _image(model: Model) -> str:
    question, image = (
        "What colour is this image? Answer in one word.",
        BinaryContent(_green_square(), "image/png"),
    )
    result = await _agent(model).run([question, image], usage_limits=_LIMITS)
    _expect("green" in result.output.lower(), "green", result.output)
    return ""


def _green_square(side: int = 64) -> bytes:
    """Return a green PNG. A model that cannot see tends to guess red or blue."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + bytes([0, 160, 0]) * side) * side)
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, pixels, b"IEND")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


_CHECKS = {
    "text": _text,
    "streaming": _streaming,
    "tool call": _tool_call,
    "typed output": _typed_output,
    "image": _image,
}
