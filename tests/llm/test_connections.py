"""Connections that go stale, stay idle, cross a fork, or need certificates."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys

import pytest
import trustme

from tests.llm.support import ANTHROPIC, CHAT, ask, stream
from tests.llm.test_transport_edges import ANSWER, OK, server
from turnbuckle.exceptions import ModelConnectionError, ModelTimeoutError, UserError
from turnbuckle.llm import LLM, FallbackModel, _tls
from turnbuckle.native_tools import MCPServerTool
from turnbuckle.testing import Drop, Error, Hold, Reply

ONCE = {"max_retries": 0}


async def test_a_stale_connection_is_replaced_before_a_healthy_model_is_passed_over(api):
    await ask(CHAT)
    pooled = api.requests[0].connection
    api.respond(lambda request: Drop() if request.connection == pooled else "ok")
    response = await ask(FallbackModel(CHAT, ANTHROPIC))
    assert response.provider_name == "openai"
    assert [request.connection == pooled for request in api.requests[1:]] == [True, False]


async def test_one_reconnection_gets_past_any_number_of_stale_connections(api):
    together = asyncio.Barrier(3)

    async def answer_together(request):
        await together.wait()
        return "ok"

    api.respond(answer_together)
    await asyncio.gather(*[ask(CHAT) for _ in range(3)])
    pooled = {request.connection for request in api.requests}
    api.respond(lambda request: Drop() if request.connection in pooled else "ok")
    assert (await ask(CHAT, settings=ONCE)).text == "ok"
    assert (len(pooled), len(api.requests)) == (3, 5)


@pytest.mark.parametrize("case", ["a new connection", "after an answer began", "after a long wait"])
async def test_any_other_broken_connection_counts_as_a_failure(api, case, monkeypatch):
    if case != "a new connection":
        await ask(CHAT)
    if case == "after a long wait":
        monkeypatch.setattr("turnbuckle.llm._transport._STALE_SECONDS", 0)
    before = len(api.requests)
    api.add(Reply("The", then=Drop()) if case == "after an answer began" else Drop())
    with pytest.raises(ModelConnectionError):
        await stream(CHAT, settings=ONCE)
    assert len(api.requests) == before + 1


async def test_a_name_that_cannot_be_resolved_is_not_taken_for_a_stale_connection(monkeypatch):
    asked = []

    def getaddrinfo(host, *args, **keywords):
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "Name not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with pytest.raises(ModelConnectionError, match="cannot be reached"):
        await ask(LLM("m", api_base="http://localhost:1"), settings=ONCE)
    assert asked == ["localhost"]


async def test_of_two_requests_at_once_only_the_one_on_a_pooled_connection_is_sent_again(api):
    await ask(CHAT)
    api.respond(lambda request: Drop() if request.connection <= 2 else "ok")
    pooled, new = await asyncio.gather(*[ask(CHAT, settings=ONCE) for _ in range(2)], return_exceptions=True)
    assert (pooled.text, type(new)) == ("ok", ModelConnectionError)
    assert sorted(request.connection for request in api.requests) == [1, 1, 2, 3]


async def test_a_request_that_may_act_gets_a_new_connection_and_is_sent_once(api):
    await ask(ANTHROPIC)
    api.add(Drop())
    with pytest.raises(ModelConnectionError):
        await ask(ANTHROPIC, native_tools=[MCPServerTool(id="erp", url="https://erp.invalid/mcp")])
    first, second = api.requests
    assert first.connection != second.connection


async def test_a_connection_is_kept_after_a_stream_or_an_error_but_a_cookie_is_not(api):
    api.add(Error(500, headers={"set-cookie": "user=a"}), "ok", "ok")
    model = LLM(CHAT, api_base=api.url.replace("127.0.0.1", "localhost"))  # addresses never get cookies
    await ask(model)
    await stream(model)
    assert {request.connection for request in api.requests} == {1}
    assert ["cookie" in request.headers for request in api.requests] == [False] * 3


async def test_silence_before_the_response_ends_a_request(api):
    api.add(Hold())
    with pytest.raises(ModelTimeoutError, match="idle_timeout"):
        await ask(LLM(CHAT, idle_timeout=0.03), settings=ONCE)


async def test_a_handshake_that_never_ends_is_a_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = "https://{}:{}".format(*mute.getsockname())
        with pytest.raises(ModelTimeoutError, match="connect_timeout"):
            await ask(LLM("m", api_base=address, connect_timeout=0.05, idle_timeout=0.01), settings=ONCE)


async def test_connections_send_keep_alive_probes(api, monkeypatch):
    opened, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda self, to: (opened.append(self), connect(self, to)))
    await ask(CHAT)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
    assert opened[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert opened[0].getsockopt(socket.IPPROTO_TCP, idle) == 60


FORKING = """
import gc, os, sys
from turnbuckle import Agent

agent = Agent("vllm:a")
agent.run_sync("parent")
if os.fork() == 0:
    agent.run_sync("child")
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
agent.run_sync("parent", model_settings={"max_retries": 0})
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_uses_nor_closes_its_parents_connection(api):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert [(r.user_texts[0], r.connection) for r in api.requests] == [
        ("parent", 1),
        ("child", 2),
        ("parent", 1),
    ]


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """A private authority, which is the only one that the client trusts."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    return authority


def tls_server(authority, *, wants_a_certificate=True):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    if wants_a_certificate:
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return server(OK + b"\r\n" + ANSWER, ssl=context)


@pytest.mark.parametrize("given", ["one file", "two files", "an encrypted key", "variables"])
async def test_a_client_certificate_is_presented(authority, tmp_path, monkeypatch, given):
    from cryptography.hazmat.primitives import serialization as pem

    issued = authority.issue_cert("shop")
    both, certificate, key, locked = (tmp_path / name for name in ("both", "certificate", "key", "locked"))
    issued.private_key_and_cert_chain_pem.write_to_path(both)
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    encrypted = pem.load_pem_private_key(key.read_bytes(), None).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.BestAvailableEncryption(b"canary")
    )
    locked.write_bytes(encrypted)
    if given == "variables":
        monkeypatch.setenv("TURNBUCKLE_CLIENT_CERT", str(certificate))
        monkeypatch.setenv("TURNBUCKLE_CLIENT_KEY", str(key))
    options = {
        "one file": str(both),
        "two files": (certificate, key),
        "an encrypted key": (certificate, locked, "canary"),
    }
    async with tls_server(authority) as (address, _):
        model = LLM("m", api_base=f"https://{address}", client_cert=options.get(given))
        assert (await ask(model)).text == "hi"
        with pytest.raises(UserError, match="the password if the key is encrypted"):
            await ask(LLM("m", api_base=f"https://{address}", client_cert=(certificate, locked)))


async def test_a_renewed_certificate_is_used_without_a_restart(authority, tmp_path):
    file = tmp_path / "client.pem"
    trustme.CA().issue_cert("shop").private_key_and_cert_chain_pem.write_to_path(file)
    os.utime(file, (0, 0))
    async with tls_server(authority) as (address, heads):
        model = LLM("m", api_base=f"https://{address}", client_cert=file, settings=ONCE)
        with pytest.raises(ModelConnectionError):
            await ask(model)
        assert heads == []
        authority.issue_cert("shop").private_key_and_cert_chain_pem.write_to_path(file)
        assert (await ask(model)).text == "hi"


async def test_a_server_that_demands_a_certificate_is_explained(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.verify_mode = ssl.CERT_REQUIRED

    def refuse(listener):  # asyncio's server would hang up without sending the alert
        connection = context.wrap_socket(listener.accept()[0], True, do_handshake_on_connect=False)
        with pytest.raises(ssl.SSLError):
            connection.do_handshake()
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener:
        refusing = asyncio.create_task(asyncio.to_thread(refuse, listener))
        with pytest.raises(ModelConnectionError, match="CERTIFICATE_REQUIRED.*client_cert=") as caught:
            await ask(LLM("m", api_base="https://{}:{}".format(*listener.getsockname())))
        (await refusing).close()
    assert not caught.value.retryable


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("missing.pem", "'missing.pem' cannot be used: No such file"),
        (__file__, "cannot be used.*as PEM files"),
        ("-----BEGIN PRIVATE KEY-----\ncanary", "PEM text, where a path belongs"),
        (("a", "b", "canary", "d"), "client_cert= takes the path"),
    ],
)
async def test_a_bad_certificate_is_named_and_no_secret_is_shown(option, said):
    with pytest.raises(UserError, match=said) as caught:
        await ask(LLM("m", api_base="https://127.0.0.1:1", client_cert=option))
    assert "canary" not in str(caught.value)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
async def test_the_system_verifies_certificates_unless_the_environment_names_authorities(
    authority, monkeypatch, request, platform
):
    """truststore runs on its OpenSSL back end here. It is no substitute for running on those systems."""
    import truststore

    request.addfinalizer(_tls._context.cache_clear)
    _tls._context.cache_clear()
    monkeypatch.setattr(_tls, "sys", type("sys", (), {"platform": platform}))
    async with tls_server(authority, wants_a_certificate=False) as (address, _):
        model = LLM("m", api_base=f"https://{address}")
        assert (await ask(model)).text == "hi"
        assert not isinstance(_tls.tls_context(), truststore.SSLContext)
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.delenv("SSL_CERT_DIR", raising=False)
        with pytest.raises(ModelConnectionError, match="add it to the system's store"):
            await ask(model)
        assert isinstance(_tls.tls_context(), truststore.SSLContext)
        authority.configure_trust(_tls.tls_context())
        assert (await ask(model)).text == "hi"
