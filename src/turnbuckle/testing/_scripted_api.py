"""`ScriptedAPI`: picks the answer to each request, and keeps the requests."""

import asyncio
import inspect
import json
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Self

from turnbuckle.exceptions import UserError
from turnbuckle.schema.example import example
from turnbuckle.testing._request import Request
from turnbuckle.testing._rules import violation
from turnbuckle.testing._script import Call, Error, Reply
from turnbuckle.testing._server import Outcome, Server

Answer = Outcome | Call | str
Responder = Callable[[Request], Answer | Awaitable[Answer]]
Step = Answer | Responder

_VENDORS = (
    "OPENROUTER",
    "XAI",
    "GROQ",
    "MISTRAL",
    "DEEPSEEK",
    "TOGETHER",
    "FIREWORKS",
    "CEREBRAS",
    "MOONSHOT",
)
_OPENAI_LIKE = ("OPENAI", "OLLAMA", "LMSTUDIO", "VLLM", *_VENDORS)
_KEYED = ("OPENAI", "ANTHROPIC", "GEMINI", "AZURE_OPENAI", *_VENDORS)
_CLOUDS = ("AWS_BEDROCK", "GOOGLE_VERTEX", "ANTHROPIC_VERTEX")
_BRIDGE_PREFIXES = ("mcp__host__", "mcp_host_")  # Claude Code's and Gemini CLI's


class ScriptedAPI:
    """A model API on a loopback port, for the length of a `with` block.

    It speaks Chat Completions, Responses, Anthropic Messages and Gemini, streamed or not.
    `script` is a list with one step for each request, or one function that answers them all. A request past
    the end of the list gets a 400. With no script, every request gets a plain answer.

    A function may block. An async one runs on the event loop that supplied it, if there is one, so it can
    wait for that loop's events. What a function raises is raised again when the block ends.

    With `strict=True`, a request that its provider is known to refuse gets a 400 and takes no step. The
    reason is added to `violations`, and any that are still there when the block ends raise `AssertionError`.
    """

    strict = False
    """The default value of `strict` for every instance."""

    def __init__(
        self, script: Iterable[Step] | Responder | None = None, *, strict: bool | None = None
    ) -> None:
        if strict is not None:
            self.strict = strict
        self.requests: list[Request] = []
        self.violations: list[str] = []
        self._steps: deque[Step] = deque()
        self._otherwise: Responder = _improvise
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._call_numbers = count(1)
        self._faults: list[BaseException] = []
        self._server: Server | None = None
        if callable(script):
            self.respond(script)
        elif script is not None:
            self.add(*[script] if isinstance(script, Answer) else script)

    def add(self, *steps: Step) -> None:
        """Append steps to the script. They come before a function that answers every request."""
        self._note_loop()
        if self._otherwise is _improvise:
            self._otherwise = self._exhausted
        self._steps.extend(steps)

    def respond(self, responder: Responder) -> None:
        """Answer with `responder` whenever no step is waiting."""
        self._note_loop()
        self._otherwise = responder

    @property
    def url(self) -> str:
        """The address with no path. OpenAI's clients expect `/v1` after it."""
        if self._server is None:
            raise UserError("This ScriptedAPI has not started. Use it as `with ScriptedAPI(...) as api:`.")
        return "http://{}:{}".format(*self._server.address)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that send each vendor's traffic here, with dummy keys."""
        return {
            **{f"{vendor}_BASE_URL": f"{self.url}/v1" for vendor in _OPENAI_LIKE},
            **dict.fromkeys(
                ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "AZURE_OPENAI_ENDPOINT"), self.url
            ),
            **{f"{vendor}_API_KEY": "scripted-dummy-key" for vendor in _KEYED},
            **{f"{cloud}_BASE_URL": self.url for cloud in _CLOUDS},
            "AWS_BEARER_TOKEN_BEDROCK": "scripted-dummy-key",
        }

    def __enter__(self) -> Self:
        self._server = Server(self._answer)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._server:
            self._server.close()
        if self._faults:
            raise self._faults[0]
        if self.violations:  # a client may have recovered from the 400, which would hide them
            raise AssertionError("\n".join(["A provider would have refused these:", *self.violations]))

    def _note_loop(self) -> None:
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    def _answer(self, request: Request) -> Outcome:
        problem = violation(request) if self.strict else None
        with self._lock:
            self.requests.append(request)
            if problem:
                self.violations.append(f"Request {len(self.requests)}, to {request.model}: {problem}")
                return Error(400, problem, headers={"x-should-retry": "false"})
            step = self._steps.popleft() if self._steps else self._otherwise
        try:
            answer = step(request) if callable(step) else step
            return self._outcome(self._wait(answer) if inspect.isawaitable(answer) else answer, request)
        except BaseException as fault:  # pytest.fail() is not an Exception
            if not isinstance(fault, CancelledError):
                self._faults.append(fault)
            return _refusal(f"The script raised {fault!r}")

    def _wait(self, pending: Awaitable[Answer]) -> Answer:
        async def result() -> Answer:
            return await pending

        if self._loop and self._loop.is_running():
            return asyncio.run_coroutine_threadsafe(result(), self._loop).result()
        return asyncio.run(result())

    def _outcome(self, answer: Answer, request: Request) -> Outcome:
        match answer:
            case str():
                return Reply(answer)
            case Call():
                return self._outcome(Reply(calls=[answer]), request)
            case Reply():
                calls = [self._numbered(_as_offered(call, request)) for call in answer.calls]
                return replace(answer, calls=calls)
        if not isinstance(answer, Outcome):
            raise UserError(f"{answer!r} is not a step. Use text, Reply, Call, Error, Raw, Drop or Hold.")
        return answer

    def _numbered(self, call: Call) -> Call:
        return replace(call, id=f"call_{next(self._call_numbers)}") if call.id is None else call

    def _exhausted(self, request: Request) -> Error:
        return _refusal(f"The script is exhausted: it has no step for request {len(self.requests)}")


def _as_offered(call: Call, request: Request) -> Call:
    """`call`, under the name that an agent CLI gave the agent's tool, so one script serves every runtime."""
    names = (prefix + call.name for prefix in ("", *_BRIDGE_PREFIXES))
    return replace(call, name=next((name for name in names if name in request.tools), call.name))


def _improvise(request: Request) -> Answer:
    """Return the smallest answer that lets a turn finish. It never calls the agent's own tools."""
    if request.tool_required:
        for name, schema in request.tools.items():
            if name.startswith("final_result"):
                return Call(name, example(schema or {}))
    if request.output_schema:
        return json.dumps(example(request.output_schema))
    return "This is a scripted answer."


def _refusal(problem: str) -> Error:
    return Error(400, f"ScriptedAPI: {problem}.", headers={"x-should-retry": "false"})
