import asyncio
import gzip
import json
import socket
import threading
import zlib
from datetime import datetime
from http.client import HTTPConnection, IncompleteRead, RemoteDisconnected
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from turnbuckle.exceptions import UserError
from turnbuckle.testing import Call, Drop, Error, Hold, Raw, Reply, Request, ScriptedAPI

CHAT = "/v1/chat/completions"


@pytest.fixture
def send():
    """Sends a request on a new connection, and returns the connection."""
    connections = []

    def send(api, prompt="Hello", **body):
        connections.append(connection := HTTPConnection(api.url.removeprefix("http://")))
        connection.request(
            "POST", CHAT, json.dumps({"messages": [{"role": "user", "content": prompt}], **body})
        )
        return connection

    yield send
    for connection in connections:
        connection.close()


def said(connection):
    return json.load(connection.getresponse())["choices"][0]["message"]


def test_steps_answer_in_order_on_one_kept_connection(send):
    with ScriptedAPI(["one", lambda request: request.path]) as api:
        api.add(Call("add"))
        connection = send(api)
        assert said(connection)["content"] == "one"
        connection.request("POST", f"{CHAT}?beta=true", "{}", {"X-Trace": "7"})
        assert said(connection)["content"] == f"{CHAT}?beta=true"
        assert said(send(api))["tool_calls"][0]["id"] == "call_1"
    assert [request.connection for request in api.requests] == [1, 1, 2]
    assert api.requests[1].headers["x-trace"] == "7"


def test_leaving_the_block_closes_the_port_and_held_connections(send):
    with ScriptedAPI([Raw("a", then=Hold())]) as api:
        response = send(api).getresponse()
        assert response.read(1) == b"a"
    with pytest.raises(IncompleteRead):
        response.read()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2])))


def test_a_blocked_function_holds_up_no_other_request(send):
    release = threading.Event()

    def answer(request):
        if request.user_texts == ["slow"]:
            release.wait()
        return request.user_texts[0]

    with ScriptedAPI(answer) as api:
        slow = send(api, "slow")
        assert said(send(api, "quick"))["content"] == "quick"
        release.set()
        assert said(slow)["content"] == "slow"


async def test_an_async_function_shares_the_tests_events(send):
    arrived, release = asyncio.Event(), asyncio.Event()

    async def answer(request):
        arrived.set()
        await release.wait()
        return "released"

    with ScriptedAPI(answer) as api:
        connection = send(api)
        await arrived.wait()
        release.set()
        assert (await asyncio.to_thread(said, connection))["content"] == "released"


def test_an_async_function_works_without_a_loop(send):
    async def answer(request):
        return "fine"

    with ScriptedAPI(answer) as api:
        assert said(send(api))["content"] == "fine"


def test_a_generator_sends_each_delta_before_it_makes_the_next(send):
    seen = threading.Event()

    def deltas():
        yield "first"
        seen.wait()
        yield "second"

    with ScriptedAPI([Reply(deltas())]) as api:
        response = send(api, stream=True).getresponse()
        next(line for line in response if b"first" in line)
        seen.set()
        assert b"second" in response.read()


@pytest.mark.parametrize(
    ("answer", "raised"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: None, UserError)]
)
def test_a_faulty_function_fails_the_request_and_then_the_test(send, answer, raised):
    with pytest.raises(raised), ScriptedAPI(answer) as api:
        status = send(api).getresponse().status
    assert status == 400


def test_errors_carry_their_headers_and_body(send):
    with ScriptedAPI([Error(502, headers={"Retry-After": "3"}, body="<html>")]) as api:
        response = send(api).getresponse()
        assert (response.status, response.headers["retry-after"], response.read()) == (502, "3", b"<html>")


def test_dropping_before_and_during_a_response(send):
    with ScriptedAPI([Drop(), Reply("partial", then=Drop())]) as api:
        with pytest.raises(RemoteDisconnected):
            send(api).getresponse()
        with pytest.raises(IncompleteRead) as caught:
            send(api, stream=True).getresponse().read()
    assert b"partial" in caught.value.partial
    assert b"[DONE]" not in caught.value.partial


def test_raw_bytes_can_arrive_one_at_a_time(send):
    with ScriptedAPI([Raw(["é", "", b"\xff"], bytewise=True)]) as api:
        response = send(api).getresponse()
        assert list(iter(response.read1, b"")) == [b"\xc3", b"\xa9", b"\xff"]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_probes_and_compressed_chunked_bodies(send, encoding, compress):
    with ScriptedAPI(["one", "two"]) as api:
        connection = send(api)
        said(connection)
        for method, path, body, status in [
            ("HEAD", "/", None, 200),
            ("GET", "/v1/models?client=1", None, 200),
            ("POST", "/telemetry", "{}", 404),
            ("POST", CHAT, "{", 400),
        ]:
            connection.request(method, path, body)
            response = connection.getresponse()
            response.read()
            assert response.status == status
        data = compress(b'{"model": "packed"}')
        connection.request("POST", CHAT, iter([data[:5], data[5:]]), {"Content-Encoding": encoding})
        assert said(connection)["content"] == "two"
    assert [request.model for request in api.requests] == ["", "packed"]


class Ticket(BaseModel):
    id: UUID
    opened: datetime
    kind: Literal["bug", "idea"]
    title: Annotated[str, Field(min_length=10)]
    stars: Annotated[int, Field(ge=3, le=5)]
    share: Annotated[float, Field(gt=0, lt=1)]
    tags: Annotated[list[str], Field(min_length=2)]
    spot: tuple[int, bool]
    parent: "Ticket | None"


def test_with_no_script_it_gives_text_or_the_typed_result_that_is_required(send):
    schema = Ticket.model_json_schema()
    tools = [{"function": {"name": name, "parameters": schema}} for name in ("refund", "final_result")]
    with ScriptedAPI() as api:
        assert said(send(api, tools=tools))["content"] == "This is a scripted answer."
        (call,) = said(send(api, tools=tools, tool_choice="required"))["tool_calls"]
        native = said(send(api, response_format={"json_schema": {"schema": schema}}))
    assert call["function"]["name"] == "final_result"
    assert Ticket.model_validate_json(call["function"]["arguments"]).kind == "bug"
    assert native["content"] == call["function"]["arguments"]


def test_the_address_needs_a_with_block():
    with pytest.raises(UserError, match="with ScriptedAPI"):
        _ = ScriptedAPI().url


@pytest.mark.parametrize(
    ("offered", "called"),
    [
        (["mcp__host__add"], "mcp__host__add"),
        (["mcp_host_add"], "mcp_host_add"),
        (["mcp_host_add", "add"], "add"),
        (["quick_add"], "add"),
    ],
)
def test_a_call_takes_the_name_that_a_cli_gave_the_tool(send, offered, called):
    with ScriptedAPI([Call("add")]) as api:
        (call,) = said(send(api, tools=[{"function": {"name": name}} for name in offered]))["tool_calls"]
    assert call["function"]["name"] == called


def test_tools_that_are_offered_in_the_input_are_listed():
    group = {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}
    body = {"tools": [{"name": "add"}], "input": [{"type": "additional_tools", "tools": [group]}]}
    assert Request("openai-responses", "/v1/responses", {}, body, 1).tool_names == ["add", "exec"]
