"""Retries, deadlines, connections, proxies and keys."""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import pytest

from tests.llm.support import ANTHROPIC, CHAT, FORMATS, GEMINI, RESPONSES, VLLM, ask, shown, sse, stream
from turnbuckle import exceptions as errors
from turnbuckle.llm import LLM
from turnbuckle.native_tools import MCPServerTool
from turnbuckle.testing import Drop, Error, Hold, Raw, Reply, ScriptedAPI

ONCE = {"max_retries": 0}


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("fault", [Error(429), Error(500), Error(529), Drop()])
async def test_passing_faults_are_retried(api, model, fault):
    api.add(fault, fault, "ok")
    assert (await ask(model)).text == "ok"
    assert api.requests[0].body == api.requests[2].body


@pytest.mark.parametrize(
    ("fault", "kind", "requests"),
    [
        (Error(503), errors.ModelHTTPError, 3),
        (Error(429), errors.ModelRateLimitError, 3),
        (Error(400), errors.ModelHTTPError, 1),
        (Error(401), errors.ModelAuthenticationError, 1),
        (Error(400, "API key not valid."), errors.ModelAuthenticationError, 1),
        (Error(400, "prompt is too long: 300000 tokens"), errors.ModelContextWindowExceededError, 1),
        (Error(429, body={"error": {"code": "insufficient_quota"}}), errors.ModelRateLimitError, 1),
        (Error(500, headers={"x-should-retry": "false"}), errors.ModelHTTPError, 1),
        (Error(429, headers={"retry-after": "3600"}), errors.ModelRateLimitError, 1),
        (Error(429, headers={"retry-after": "soon"}), errors.ModelRateLimitError, 3),
    ],
)
async def test_errors_are_typed_and_retries_bounded(api, fault, kind, requests):
    api.respond(lambda request: fault)
    with pytest.raises(kind) as caught:
        await ask(CHAT)
    assert type(caught.value) is kind
    assert len(api.requests) == requests


@pytest.mark.parametrize(
    "fault",
    [
        lambda now: Error(429, headers={"retry-after": "45"}),
        lambda now: Error(429, headers={"retry-after-ms": "45000"}),
        lambda now: Error(429, headers={"retry-after": formatdate(now + 45, usegmt=True)}),
        lambda now: Error(429, body={"error": {"details": [{"retryDelay": "45s"}]}}),
    ],
)
async def test_a_wait_past_the_deadline_is_not_begun(api, fault):
    api.add(lambda request: fault(time.time()))
    with pytest.raises(errors.ModelRateLimitError) as caught:
        await ask(GEMINI, settings={"timeout": 20})
    assert caught.value.retry_after == pytest.approx(45, abs=10)


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("fault", [Error(529, "Overloaded"), Drop()])
async def test_a_stream_that_fails_midway_is_reset_and_asked_again(api, model, fault):
    api.add(Reply("The sh", then=fault), "The shelf")
    events = []
    response = await ask(model, emit=events.append)
    assert response.text == shown(events) == "The shelf"
    assert [event.event_kind for event in events].count("stream_reset") == 1


@pytest.mark.parametrize("model", [RESPONSES, ANTHROPIC])
async def test_a_request_that_may_have_acted_is_never_retried(api, model):
    api.add(Error(503, "token-0001 failed"))
    server = MCPServerTool(id="erp", url="https://erp.invalid/mcp", authorization_token="token-0001")
    with pytest.raises(errors.ModelHTTPError, match=r"\[redacted\] failed") as caught:
        await ask(model, native_tools=[server])
    assert (len(api.requests), caught.value.retryable) == (1, False)


async def test_silence_and_the_deadline_end_a_request(api):
    api.respond(lambda request: Reply("The", then=Hold()))
    with pytest.raises(errors.ModelTimeoutError, match="idle_timeout"):
        await stream(LLM(CHAT, idle_timeout=0.03), settings=ONCE)
    with pytest.raises(errors.ModelTimeoutError, match="`timeout` of 0.03"):
        await stream(CHAT, settings={"timeout": 0.03})


async def test_a_server_that_is_not_running_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with pytest.raises(errors.ModelConnectionError, match=f"{address} cannot be reached"):
            await ask(LLM("ollama:qwen3", api_base=address), settings=ONCE)


async def test_cancelling_a_stream_leaves_the_pool_usable(api):
    api.add(Reply("The", then=Hold()), "ok")
    heard = asyncio.Event()
    task = asyncio.create_task(ask(CHAT, emit=lambda event: heard.set()))
    await heard.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await ask(CHAT)).text == "ok"


@pytest.mark.parametrize("kind", [TimeoutError, OSError])
async def test_a_listeners_own_error_is_not_taken_for_the_networks(api, kind):
    def listener(event):
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        await ask(CHAT, emit=listener)
    assert len(api.requests) == 1


def test_a_connection_is_shared_within_a_loop_and_never_across_loops(api):
    async def twice():
        await ask(CHAT)
        await ask(ANTHROPIC)

    asyncio.run(twice())
    asyncio.run(twice())
    first, second, third, fourth = [request.connection for request in api.requests]
    assert first == second != third == fourth


@pytest.mark.slow
async def test_more_than_a_hundred_requests_are_in_flight_at_once(api):
    everyone = asyncio.Barrier(130)

    async def answer(request):
        await everyone.wait()
        return "ok"

    api.respond(answer)
    assert {response.text for response in await asyncio.gather(*[ask(CHAT) for _ in range(130)])} == {"ok"}


ENDINGS = {
    "asyncio.run": "asyncio.run(go()); asyncio.run(go())",
    "left open": "asyncio.new_event_loop().run_until_complete(go())",
    "closed": "old = asyncio.new_event_loop(); old.run_until_complete(go()); old.close(); asyncio.run(go())",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_loads_only_what_it_uses_and_ends_quietly(api, ending):
    api.respond(lambda request: sse("[DONE]", then=Hold()) if request.stream else "ok")
    program = f"""
import asyncio, sys
from turnbuckle.llm import LLM
LLM("vllm:a")
assert "aiohttp" not in sys.modules
from tests.llm.support import ask, stream
async def go():
    await stream("vllm:a")
    await ask("vllm:a")
{ENDINGS[ending]}
assert not {{"turnbuckle.llm._anthropic", "turnbuckle.llm._responses", "pydantic"}} & set(sys.modules)
"""
    flags = ["-W", "always::ResourceWarning"] if ending == "asyncio.run" else []
    done = subprocess.run([sys.executable, *flags, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


async def test_proxy_variables_are_honoured_except_for_loopback(api, monkeypatch):
    seen = []

    async def proxy(reader, writer):
        seen.append((await reader.readuntil(b"\r\n\r\n")).decode())
        body = json.dumps({"choices": [{"message": {"content": "by proxy"}}]}).encode()
        writer.write(
            b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        await reader.read()
        writer.close()

    api.add("direct")
    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
        monkeypatch.setenv("HTTP_PROXY", "http://me:pw@{}:{}".format(*server.sockets[0].getsockname()))
        assert (await ask(LLM("m", api_base="http://model.invalid/v1"))).text == "by proxy"
        assert (await ask(VLLM)).text == "direct"
    assert seen[0].startswith("POST http://model.invalid/v1/chat/completions ")
    assert "Proxy-Authorization: Basic bWU6cHc=" in seen[0]


@pytest.mark.filterwarnings("error::ResourceWarning")
async def test_a_large_body_arrives_whole_at_each_attempt(api):
    prompt = "bin " * 2**19
    api.add(Error(500), "ok")
    await ask(CHAT, prompt)
    assert [request.user_texts for request in api.requests] == [[prompt]] * 2


async def test_a_redirect_is_not_followed(api):
    with ScriptedAPI() as elsewhere:
        api.add(Error(307, headers={"location": f"{elsewhere.url}/v1/messages"}))
        with pytest.raises(errors.ModelHTTPError, match="Redirects are not followed"):
            await ask(ANTHROPIC)
    assert elsewhere.requests == []


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize(
    "fault", [Error(404, "no canary-0001 \x1b[2J"), Reply("a", then=Error(500, "no canary-0001")), Drop()]
)
async def test_the_key_shows_nowhere(api, model, fault, caplog):
    key = "canary-0001"
    caplog.set_level(0)
    api.respond(lambda request: fault)
    llm, events = LLM(model, api_key=key), []
    with pytest.raises(errors.ModelAPIError) as caught:
        await ask(llm, emit=events.append)
    error, request = caught.value, api.requests[0]
    assert any(key in value for value in request.headers.values())
    assert error.__context__ is None
    assert "\x1b" not in str(error)
    views = [traceback.format_exception(error), vars(error), pickle.dumps(error), llm, events, caplog.text]
    assert key not in repr([*views, request.path, request.body])


async def test_a_key_with_a_line_break_is_refused_without_being_shown(api):
    with pytest.raises(errors.UserError, match="not one line") as caught:
        await ask(LLM(CHAT, api_key="canary\r\nx-other: 1"))
    assert "canary" not in str(caught.value)


@pytest.mark.parametrize("start", ["data: ", '{"choices": "'])
async def test_an_endless_event_or_body_is_refused(api, start, monkeypatch):
    monkeypatch.setattr("turnbuckle.llm._reader.MAX_EVENT_BYTES", 2**20)
    api.add(Raw([start, *["x" * 2**16] * 20], then=Hold()))
    with pytest.raises(errors.ModelInvalidResponseError, match="more than 1 MB"):
        await stream(CHAT)
