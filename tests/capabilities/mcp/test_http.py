import socket
from contextlib import contextmanager

import pytest

from tests.capabilities.workspace.driving import drive, names, python_process, results, use
from turnbuckle import Agent
from turnbuckle.capabilities import MCP
from turnbuckle.exceptions import MCPConnectionError, UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.policy import Policy
from turnbuckle.testing import Call, ScriptedAPI

pytestmark = pytest.mark.slow

TOKEN = {"authorization_token": "right-token"}


@contextmanager
def serving(transport):
    with python_process("import tests.capabilities.mcp.http_server", transport) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/{transport}"


@pytest.fixture(scope="module")
def url():
    with serving("mcp") as url:
        yield url


def test_tools_headers_and_instructions(url, monkeypatch):
    monkeypatch.setenv("TEAM", "blue")
    seen, mcp = [], MCP(url, headers={"X-Team": "${TEAM}"}, **TOKEN)
    calls = ("total", {"prices": [1, 2]}), ("header", {"name": "x-team"}), ("photo", {"size": 3_000_000})
    run = drive(mcp, *calls, seen=seen)
    total, team, photo = results(run)
    assert (total.content, team.content, len(photo.files[0].data)) == (3, "blue", 3_000_000)
    assert seen[0].instructions == "Prices are in cents."
    assert run.receipts[0].targets[0].startswith("127.0.0.1-")


def test_a_changed_list_is_seen_by_every_client(url):
    seen = []
    with MCP(url, **TOKEN) as bystander:
        assert results(drive(MCP(url, **TOKEN), ("grow", {}), ("grown", {})))[1].content == "new"
        drive(bystander, seen=seen)
    assert "grown" in names(seen[0])


def test_a_refused_token_is_explained_and_not_shown(url):
    mcp = MCP(f"{url}?key=query-secret", authorization_token="wrong-token", id="shop")
    with pytest.raises(MCPConnectionError, match="'shop'.*HTTP 401.*authorization_token") as raised:
        drive(mcp)
    for secret in ("wrong-token", "query-secret"):
        assert secret not in f"{raised.value} {raised.value.__context__} {mcp!r}"


def test_the_sdk_logs_an_address_only_where_the_manual_says_and_never_a_header_that_is_sent(url, caplog):
    caplog.set_level("DEBUG")
    use(MCP(f"{url}?key=query-secret", **TOKEN), "total", prices=[1])
    showing = {(r.name.partition(".")[0], r.levelname) for r in caplog.records if "query-secret" in r.message}
    assert showing == {("httpx2", "INFO"), ("mcp", "DEBUG")}
    assert "right-token" not in caplog.text


def test_a_server_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(MCPConnectionError, match="Cannot connect to the MCP server 'shop'"):
            drive(MCP(f"http://127.0.0.1:{closed.getsockname()[1]}/mcp", id="shop"))


@pytest.mark.parametrize("transport", ["mcp", "sse"])
def test_a_server_that_dies_in_a_call_and_stays_down(transport):
    with serving(transport) as url, MCP(url, **TOKEN) as mcp:
        assert use(mcp, "total", prices=[2, 2]).content == 4
        run = drive(mcp, ("die", {}), ("total", {"prices": []}))
    assert [receipt.status for receipt in run.receipts] == ["unknown", "failed"]
    assert "The call was not sent" in results(run)[1].content


def on(api, model, mcp, **options):
    base = api.url + "/v1" * model.startswith("openai")
    return Agent(LLM(model, api_base=base, api_key="dummy"), capabilities=[mcp], **options)


def test_native_hands_the_server_to_a_provider_that_can_call_it():
    address = "http://127.0.0.1:9/mcp"
    mcp = MCP(address, native=True, id="shop", allowed_tools=["total"], **TOKEN)
    with ScriptedAPI(["Done.", "Done."]) as api:
        on(api, "openai-responses:gpt-5", mcp).run_sync("Go.")
        on(api, "anthropic:claude-sonnet-4-5", mcp).run_sync("Go.")
        with pytest.raises(UserError, match="is refused"):
            on(api, "openai-responses:gpt-5", mcp, policy=Policy(deny=["network.access"])).run_sync("Go.")
    (tool,) = api.requests[0].body["tools"]
    assert [tool[key] for key in ("type", "server_label", "server_url")] == ["mcp", "shop", address]
    assert (tool["allowed_tools"], tool["authorization"]) == (["total"], "right-token")
    assert api.requests[1].body["mcp_servers"][0]["authorization_token"] == "right-token"


def test_native_calls_the_server_from_here_for_any_other(url):
    with ScriptedAPI([Call("total", {"prices": [3, 4]}), "Done."]) as api:
        on(api, "openai-chat:gpt-5", MCP(url, native=True, **TOKEN)).run_sync("Go.")
        with pytest.raises(UserError, match="Drop local=False"):
            on(api, "openai-chat:gpt-5", MCP(url, native=True, local=False)).run_sync("Go.")
    assert api.requests[1].tool_results == ["7"]
