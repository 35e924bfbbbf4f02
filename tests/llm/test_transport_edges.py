"""What the transport does with HTTP itself, against a bare socket."""

import asyncio
import gzip
import json
import os
import shutil
import ssl
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from turnbuckle import LLM, Agent
from turnbuckle.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelTimeoutError,
    UserError,
)

ANSWER = json.dumps({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}).encode()
OK = b"HTTP/1.1 200 OK\r\n"


@asynccontextmanager
async def listening(serve, **options):
    async with await asyncio.start_server(serve, "127.0.0.1", 0, **options) as sockets:
        yield f"127.0.0.1:{sockets.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def server(reply, *, hang_up=True, **options):
    """Sends `reply` to each request, and collects the requests' heads."""
    heads = []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
        await reader.readexactly(
            int(heads[-1].partition("content-length: ")[2].split()[0]) if "post" in heads[-1][:4] else 0
        )
        writer.write(reply)
        if not hang_up:
            await reader.read()
        writer.close()

    async with listening(serve, **options) as address:
        yield address, heads


async def ask(address, **options):
    model = LLM("openai-chat:m", api_base=address, settings={"max_retries": 0}, **options)
    return (await Agent(model).run("hello")).output


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"\r\n" + ANSWER,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER),
        OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(ANSWER, mtime=0),
        OK + b"Set-Cookie: " + b"c" * 20_000 + b"\r\n\r\n" + ANSWER,
    ],
    ids=["ended by closing", "after an interim response", "compressed", "after a long header"],
)
async def test_a_body_is_read_however_it_is_framed(reply):
    async with server(reply) as (address, heads):
        assert await ask(f"http://{address}/v1", headers={"Content-Length": "1", "X-Team": "a"}) == "hi"
    assert heads[0].startswith("post /v1/chat/completions http/1.1\r\n")
    assert (f"host: {address}" in heads[0], "x-team: a" in heads[0], heads[0].count("content-length")) == (
        True,
        True,
        1,
    )


@pytest.mark.parametrize("header", [{"Expect": "100-continue"}, {"Transfer-Encoding": "chunked"}])
async def test_a_callers_header_does_not_change_how_the_request_is_framed(header):
    async with server(OK + b"\r\n" + ANSWER) as (address, heads), asyncio.timeout(5):
        assert await ask(f"http://{address}/v1", headers=header) == "hi"
    assert next(iter(header)).lower() not in heads[0]


async def test_a_body_that_the_idle_timeout_ends_is_not_taken_for_whole():
    async with server(OK + b"\r\n" + ANSWER[:20], hang_up=False) as (address, _):
        with pytest.raises(ModelTimeoutError, match="silent"):
            await ask(f"http://{address}/v1", idle_timeout=0.05)


async def test_the_idle_timeout_works_on_a_loop_whose_timers_do_not_tell_their_time(monkeypatch):
    """uvloop returns such a handle for a timer that is due within half a millisecond."""
    loop = asyncio.get_running_loop()
    call_at = loop.call_at

    def plain_call_at(*args, **keywords):
        return SimpleNamespace(cancel=call_at(*args, **keywords).cancel)

    monkeypatch.setattr(loop, "call_at", plain_call_at)
    async with asyncio.timeout(5), server(OK + b"\r\n" + ANSWER[:20], hang_up=False) as (address, _):
        with pytest.raises(ModelTimeoutError, match="silent"):
            await ask(f"http://{address}/v1", idle_timeout=0.05)


async def test_a_proxy_gets_its_own_credentials_and_a_tunnel_hides_the_key(monkeypatch):
    async with server(b"HTTP/1.1 403 No\r\n\r\n") as (proxy, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:word@{proxy}")
        with pytest.raises(ModelConnectionError, match="proxy that failed: HTTP 403"):
            await ask("https://models.invalid/v1", api_key="canary-1")
    assert heads[0].startswith("connect models.invalid:443 ")
    assert ("proxy-authorization: basic" in heads[0], "canary" in heads[0]) == (True, False)

    async with server(OK + b"\r\n" + ANSWER) as (proxy, heads):
        monkeypatch.setenv("HTTP_PROXY", f"http://user:word@{proxy}")
        assert await ask("http://models.invalid/v1") == "hi"
    assert heads[0].startswith("post http://models.invalid/v1/chat/completions ")
    assert "proxy-authorization: basic" in heads[0]


async def test_a_malformed_chunk_cannot_outlast_the_timeouts():
    heard = asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        piece = b'data: {"choices": [{"delta": {"content": "hi"}}]}\n\n'
        writer.write(OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(piece), piece))
        await heard.wait()
        writer.write(b"not a size\r\n")
        writer.close()

    async with listening(serve) as address, asyncio.timeout(10):
        model = LLM("openai-chat:m", api_base=address, settings={"max_retries": 0}, idle_timeout=0.2)
        async with Agent(model).run_stream("hello") as stream:
            heard.set()
            with pytest.raises(ModelAPIError):
                await stream.get_output()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancelled", "refused"])
async def test_the_rest_of_a_large_request_is_not_sent_once_it_is_given_up(ending):
    size, given_up, received = 32_000_000, asyncio.Event(), asyncio.get_running_loop().create_future()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if ending == "cancelled":
            turn.cancel()
        else:
            writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        await given_up.wait()
        count = 0
        with suppress(ConnectionError):
            while data := await reader.read(2**20):
                count += len(data)
        received.set_result(count)
        writer.close()

    async with listening(serve) as address:
        turn = asyncio.create_task(Agent(LLM("openai-chat:m", api_base=address)).run("x" * size))
        with pytest.raises(asyncio.CancelledError if ending == "cancelled" else ModelHTTPError):
            await turn
        given_up.set()
        assert await received < size


@pytest.mark.parametrize(
    ("scheme", "reply", "said"),
    [
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "failed TLS: .*start its address with http://"),
        ("https", b"", "cannot be reached: it hung up"),
        ("http", b"SSH-2.0-shop\r\n\r\n", "did not answer in valid HTTP"),
    ],
)
async def test_a_server_that_speaks_something_else_is_named(scheme, reply, said):
    async def serve(reader, writer):
        await reader.read(2**16)
        writer.write(reply)
        writer.close()

    async with listening(serve) as address:
        with pytest.raises(ModelConnectionError, match=said):
            await ask(f"{scheme}://{address}/v1")


@pytest.mark.slow
async def test_tls_is_verified_against_the_authorities_that_the_environment_names(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=shop -addext subjectAltName=IP:127.0.0.1"
    making = await asyncio.create_subprocess_exec(*make.split(), "-keyout", key, "-out", certificate)
    assert await making.wait() == 0
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async with server(OK + b"\r\n" + ANSWER, ssl=context) as (address, heads):
        with pytest.raises(ModelConnectionError, match=r"failed TLS: self.signed.*SSL_CERT_FILE"):
            await ask(f"https://{address}/v1")
        assert not heads
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "import turnbuckle; print(turnbuckle.Agent('vllm:m').start('hello'))"),
            env=os.environ | {"SSL_CERT_FILE": str(certificate), "VLLM_BASE_URL": f"https://{address}/v1"},
            stdout=asyncio.subprocess.PIPE,
        )
        assert (await child.communicate())[0].strip() == b"hi"


async def test_none_lifts_a_timeout_and_text_is_refused(api):
    api.add("hi")
    model = LLM("vllm:m", connect_timeout=None, idle_timeout=None, settings={"timeout": None})
    assert (await Agent(model).run("hello")).output == "hi"
    with pytest.raises(UserError, match="idle_timeout is a number of seconds"):
        LLM("vllm:m", idle_timeout="30")
