"""`turnbuckle gateway`, between the SDK's client and a real server."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import pytest
from mcp import Client, MCPError, StdioServerParameters

from tests.adapters import upstream
from tests.adapters.hooks import acts
from tests.capabilities.mcp.test_reference_servers import NODE, TOOLS, program
from tests.runtimes.clis.rig import eventually
from turnbuckle.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]

SHOP = {"command": sys.executable, "args": ["-P", upstream.__file__], "env": {"SHOP_KEY": "open-sesame"}}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "old", "version": "1"}}
CALL = {"name": "refund", "arguments": {"order_id": "A-17", "amount": 700}}
# The kit's other scenarios are about what is not offered, such as resources, prompts and tasks.
SCENARIOS = """
    server-initialize server-session-lifecycle server-stateless ping tools-list tools-call-simple-text
    tools-call-image tools-call-audio tools-call-embedded-resource tools-call-mixed-content tools-call-error
    tools-call-with-progress json-schema-2020-12 server-sse-multiple-streams dns-rebinding-protection
    http-header-validation http-custom-header-server-validation
"""


def arguments(*options, **servers):
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers or {"shop": SHOP}}))
    return ["-m", "turnbuckle", "gateway", "mcp.json", *map(str, options)]


def local(office):
    return "--policy", office.policy_file, "--store", office.store_file


def over_stdio(*options, **servers):
    command = arguments(*options, **servers)
    return Client(StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ)))


@contextmanager
def over_http(*options):
    command = [sys.executable, *arguments(*options, "--port", 0)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = process.stderr.readline()
            assert "http://" in said, said
            yield process, re.search(r"http://\S+", said)[0]
        finally:
            process.terminate()


def allow_mcp(office):
    text = office.policy_file.read_text()
    office.policy_file.write_text(
        text.replace("grants:", "grants:\n  - {effect: mcp.call, targets: ['shop/*']}")
    )


async def refund(client, amount, order="A-17"):
    result = await client.call_tool("refund", {"order_id": order, "amount": amount})
    return result.content[0].text if result.content else result.structured_content


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def test_calls_run_are_denied_and_wait_until_the_server_dies(office):
    async with over_stdio("--server", office.url, "--wait", 0) as client:
        assert await refund(client, 50) == {"refunded": 50}
        assert "was denied" in await refund(client, 9000)
        assert "waits for a person" in await refund(client, 700)
        office.answer()
        assert await refund(client, 700) == {"refunded": 700}
        assert "waits for a person" in await refund(client, 700)
        assert (await client.call_tool("test_simple_text")).is_error
        unmapped = office.inbox()[-1]
        assert (unmapped["effects"], unmapped["targets"]) == (["mcp.call"], ["shop/test_simple_text"])
        office.stop()
        assert "is not available" in await refund(client, 50)
    assert acts() == ["A-17 50", "A-17 700"]


async def test_tools_results_and_progress_pass_through_whole(office):
    allow_mcp(office)
    heard = []

    async def on_progress(*told):
        heard.append(told)

    async with over_stdio(*local(office), shop=SHOP, other=SHOP | {"excludeTools": ["refund"]}) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["shop_refund"] == upstream.REFUND.model_copy(update={"name": "shop_refund"})
        assert "other_leak" in tools
        with pytest.raises(MCPError, match="no tool named"):
            await client.call_tool("other_refund")
        mixed = await client.call_tool("shop_test_multiple_content_types")
        blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in mixed.content]
        assert blocks == upstream.RESULTS["test_multiple_content_types"]["content"]
        await client.call_tool("shop_test_tool_with_progress", progress_callback=on_progress)
        await until(lambda: len(heard) == 3)
        assert heard == [(done, 100, f"{done} done") for done in (0, 50, 100)]
        assert "open-sesame" not in (await client.call_tool("shop_leak")).content[0].text
        assert "Be kind." in client.instructions


async def test_results_are_untrusted_even_if_the_policy_names_their_tool(office):
    office.policy_file.write_text(office.policy_file.read_text() + "untrusted: ask\n")
    async with over_stdio(*local(office), "--wait", 0) as client:
        assert await refund(client, 50) == {"refunded": 50}
        assert "waits for a person" in await refund(client, 50, "B-1")
    assert office.inbox()[0]["labels"] == ["mcp__shop__refund"]


async def test_an_error_result_may_have_acted_so_it_keeps_its_budget_and_a_repeat_asks(office):
    budget = "budgets: [{effect: payments.refund, sum: amount, limit: 70}]\n"
    office.policy_file.write_text(office.policy_file.read_text() + budget)
    async with over_stdio(*local(office), "--wait", 0) as client:
        assert await refund(client, 30, "fails") == "Some text."
        assert "may have taken effect" in await refund(client, 30, "fails")
        assert "was denied" in await refund(client, 50)
    assert acts() == ["fails 30"]


async def test_an_error_code_of_the_servers_own_is_passed_on_and_leaves_a_doubt(office):
    async with over_stdio(*local(office), "--wait", 0) as client:
        with pytest.raises(MCPError, match="The bank did not reply"):
            await refund(client, 30, "raises")
        assert "may have taken effect" in await refund(client, 20, "raises")
    assert acts() == ["raises 30"]


async def test_only_the_gateway_has_the_credentials_of_an_http_server(office, monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_GATEWAY_TOKEN", "a-secret")
    with over_http(*local(office), "--session", "upstream") as (_, url):  # a server that needs a token
        shop = {"url": url, "headers": {"Authorization": "Bearer ${TURNBUCKLE_GATEWAY_TOKEN}"}}
        async with over_stdio(*local(office), shop=shop) as client:
            assert await refund(client, 50) == {"refunded": 50}
            assert "was denied" in await refund(client, 9000)
    assert acts() == ["A-17 50"]


def test_a_file_that_lists_the_gateway_itself_is_refused(office, capsys):
    itself = {"command": "not-to-be-started", "args": ["gateway", str(Path("mcp.json").absolute())]}
    assert main(arguments(*local(office), shop=SHOP, gate=itself)[2:]) == 2
    assert "is this gateway" in " ".join(capsys.readouterr().err.split())


async def test_a_killed_server_or_gateway_leaves_a_doubt(office):
    with over_http(*local(office), "--wait", 0) as (process, url):
        async with Client(url) as client:
            assert "may have taken effect" in await refund(client, 1, "kills-server")
            assert "waits for a person" in await refund(client, 2, "kills-server")

        async def hang():
            async with Client(url) as client:
                await refund(client, 1, "hangs")

        hanging = asyncio.create_task(hang())
        await until(lambda: "hangs 1" in acts())
        process.kill()
        await asyncio.gather(hanging, return_exceptions=True)
    async with over_stdio(*local(office), "--wait", 0) as client:
        assert "to say what became of it" in await refund(client, 1, "hangs")
    assert [act for act in acts() if act != "cancelled"] == ["kills-server 1", "hangs 1"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_an_answer_ends_the_wait_and_cancelling_reaches_the_server(office, mode):
    with over_http("--server", office.url, "--wait", 100) as (_, url):
        async with Client(url, mode=mode) as client:
            waiting = asyncio.create_task(refund(client, 700))
            await until(office.inbox)
            office.answer()
            assert await waiting == {"refunded": 700}

            hanging = asyncio.create_task(refund(client, 1, "hangs"))
            await until(lambda: "hangs 1" in acts())
            hanging.cancel()
            await until(lambda: "cancelled" in acts() and office.statuses() == ["passed", "unknown"])


async def test_a_call_never_runs_after_its_client_has_gone(office, monkeypatch):
    """An older client that loses its connection sends no cancellation, and its session stays open."""
    monkeypatch.setenv("TURNBUCKLE_GATEWAY_TOKEN", "a-secret")
    with over_http(*local(office), "--wait", 100) as (_, url):
        async with aiohttp.ClientSession(headers={"Accept": "application/json, text/event-stream"}) as http:

            async def send(method, params=None, **id):
                return await http.post(
                    url, json={"jsonrpc": "2.0", "method": method, "params": params or {}, **id}
                )

            assert (await send("initialize", HELLO, id=1)).status == 401
            http.headers["Authorization"] = "Bearer a-secret"
            http.headers["Mcp-Session-Id"] = (await send("initialize", HELLO, id=1)).headers["Mcp-Session-Id"]
            await send("notifications/initialized")
            lost = await send("tools/call", CALL, id=2)
            await until(office.inbox)
            lost.close()
            await (await send("ping", id=3)).read()
            office.answer()
            # This call waits for its own answer for longer than the first would need to notice its approval.
            other = await send("tools/call", {"name": "leak"}, id=4)
            await until(office.inbox)
            office.answer("denied")
            await other.read()
            assert acts() == []
            assert b'"refunded":700' in await (await send("tools/call", CALL, id=5)).read()
    assert acts() == ["A-17 700"]


def test_a_client_that_closes_stdio_ends_the_wait_of_its_call(office):
    messages = [
        {"id": 1, "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": CALL},
    ]
    command = [sys.executable, *arguments(*local(office), "--wait", 600)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as gateway:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=gateway.stdin, flush=True)
        eventually(office.inbox)
    assert (gateway.returncode, acts(), office.receipts()) == (0, [], [])


def test_listening_beyond_loopback_needs_a_token(office, capsys):
    assert main(arguments(*local(office), "--port", 0, "--host", "0.0.0.0")[2:]) == 2
    assert "TURNBUCKLE_GATEWAY_TOKEN" in capsys.readouterr().err


@pytest.mark.timeout(600)
@pytest.mark.skipif(not (TOOLS / "installed").exists(), reason="Run scripts/setup/mcp.")
def test_the_conformance_kits_scenarios_for_tools(office):
    allow_mcp(office)
    with over_http(*local(office)) as (_, url):
        command = [NODE, program("conformance"), "server", "--url", url, "--suite", "all"]
        said = subprocess.run(command, capture_output=True, text=True).stdout
    passed = re.findall(r"(\S+): [1-9]\d* passed, 0 failed", said)
    assert set(SCENARIOS.split()) <= set(passed)
    assert "caching: 4 passed, 3 failed" in said  # it also lists prompts, resources and their templates
