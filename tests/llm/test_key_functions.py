"""`api_key=` as a function."""

import asyncio
import pickle
import threading
import traceback
from contextvars import ContextVar
from itertools import count

import pytest

from tests.llm.support import ANTHROPIC, CHAT, FORMATS, ask, stream
from turnbuckle import Agent
from turnbuckle import exceptions as errors
from turnbuckle.llm import LLM, FallbackModel
from turnbuckle.testing import Call, Error, Reply


def keys():
    numbers = count(1)
    return lambda: f"canary-{next(numbers):04}"


def sent(api):
    names = ("authorization", "x-api-key", "x-goog-api-key")
    return [
        next(filter(None, map(request.headers.get, names))).removeprefix("Bearer ")
        for request in api.requests
    ]


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("kind", ["sync", "async", "returns an awaitable"])
async def test_the_function_is_asked_at_each_attempt(api, model, kind):
    next_key = keys()

    async def asked():
        return f" {next_key()}\n"

    llm = LLM(
        model, api_key={"sync": next_key, "async": asked, "returns an awaitable": lambda: asked()}[kind]
    )
    api.add(Error(500), "ok", "ok")
    await ask(llm)
    await stream(llm)
    assert sent(api) == ["canary-0001", "canary-0002", "canary-0003"]


async def test_a_token_that_expires_in_the_middle_of_a_turn_is_renewed(api):
    valid = "first-token"

    def refund() -> str:
        nonlocal valid
        valid = "second-token"
        return "refunded"

    def answer(request):
        if request.headers["authorization"] != f"Bearer {valid}":
            return Error(401)
        return request.tool_results[0] if request.tool_results else Call("refund", {})

    api.respond(answer)
    assert (await Agent(LLM(CHAT, api_key=lambda: valid), tools=[refund]).run("Go.")).output == "refunded"
    assert sent(api) == ["first-token", "second-token"]


async def test_a_refused_key_is_followed_by_one_different_key_and_never_by_the_same(api):
    api.add(Error(401), "ok")
    assert (await stream(LLM(CHAT, api_key=keys()), settings={"max_retries": 0})).text == "ok"
    api.respond(lambda request: Error(401))
    for api_key, requests in [(keys(), 2), (lambda: "canary-0001", 1)]:
        api.requests.clear()
        with pytest.raises(errors.ModelAuthenticationError, match="Check the function"):
            await ask(LLM(CHAT, api_key=api_key))
        assert len(api.requests) == requests


@pytest.mark.parametrize("status", [401, 500, "in the stream"])
async def test_no_key_that_the_function_gave_is_shown(api, status, caplog):
    def echo(request):
        text = f"no {request.headers['authorization']}"
        return Reply("a", then=Error(500, text)) if status == "in the stream" else Error(status, text)

    caplog.set_level(0)
    api.respond(echo)
    events = []
    with pytest.raises(errors.ModelHTTPError, match=r"\[redacted\]") as caught:
        await ask(LLM(CHAT, api_key=keys()), emit=events.append)
    error = caught.value
    assert len(set(sent(api))) > 1
    assert "canary" not in repr([traceback.format_exception(error), pickle.dumps(error), events, caplog.text])


async def test_a_sync_function_leaves_the_loop_free_and_sees_its_callers_context(api):
    tenant, both_asking = ContextVar("tenant"), threading.Barrier(2, timeout=30)

    def key():
        both_asking.wait()
        return tenant.get()

    async def ask_as(name):
        tenant.set(name)
        await ask(llm, name)

    llm = LLM(CHAT, api_key=key)
    await asyncio.gather(ask_as("north"), ask_as("south"))
    assert sent(api) == [request.user_texts[0] for request in api.requests]


@pytest.mark.parametrize(
    ("raised", "kind", "calls"),
    [
        (KeyError("vault"), errors.ModelAuthenticationError, 1),
        (ConnectionRefusedError("vault"), errors.ModelConnectionError, 3),
        (TimeoutError("vault"), errors.ModelConnectionError, 3),
    ],
)
async def test_a_function_that_raises_is_named_and_a_fallback_moves_on(api, raised, kind, calls):
    asked = []

    def key():
        asked.append(1)
        raise raised

    with pytest.raises(kind, match=f"its api_key function raised {type(raised).__name__}: .?vault"):
        await ask(LLM(CHAT, api_key=key))
    assert (len(asked), api.requests) == (calls, [])
    assert (await ask(FallbackModel(LLM(CHAT, api_key=key), ANTHROPIC))).provider_name == "anthropic"


@pytest.mark.parametrize(
    ("returned", "said"),
    [(None, "a NoneType"), (" ", "empty text"), (b"canary", "a bytes"), ("canary\nx: 1", "not one line")],
)
async def test_a_function_must_return_one_line_of_text(api, returned, said):
    with pytest.raises(errors.UserError, match=said) as caught:
        await ask(LLM(CHAT, api_key=lambda: returned))
    assert ("canary" in str(caught.value), api.requests) == (False, [])


async def test_a_function_that_never_returns_meets_the_timeouts(api):
    with pytest.raises(errors.ModelTimeoutError, match="getting its credential took over 0.01 s"):
        await ask(LLM(CHAT, api_key=asyncio.Event().wait, idle_timeout=0.01))
    with pytest.raises(errors.ModelTimeoutError, match="`timeout` of 0.01"):
        await ask(LLM(CHAT, api_key=asyncio.Event().wait), settings={"timeout": 0.01})
