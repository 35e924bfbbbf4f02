import asyncio
import json
import os
import shlex
import socket
import stat
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from mcp.client.oauth import InMemoryOAuthStore

from tests.capabilities.mcp.oauth_server import SERVICE_SECRET, serving_crm
from tests.capabilities.workspace.driving import calling, drive, results, use
from turnbuckle import Agent
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import MCP, MCPOAuth
from turnbuckle.cli import main
from turnbuckle.exceptions import MCPConnectionError, MCPLoginRequiredError, UserError
from turnbuckle.policy import Principal

pytestmark = pytest.mark.slow

WHOAMI = ("whoami", {})


@pytest.fixture(scope="module")
def server():
    with serving_crm() as crm:
        yield crm


@pytest.fixture
def crm(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr("webbrowser.open", browse)
    monkeypatch.chdir(tmp_path)
    server.reset()
    return server


def browse(url):
    urlopen(url).close()


def logged_in(url, **options):
    mcp = MCP(url, id="crm", **options)
    mcp.login_sync()
    return mcp


def advised(message):
    """The arguments of the command that a message tells its reader to run."""
    return shlex.split(str(message).partition("Run: turnbuckle ")[2])


def as_service(crm, secret=SERVICE_SECRET):
    return MCPOAuth(grant="client_credentials", issuer=crm.origin, client_id="billing", client_secret=secret)


def test_the_advised_command_logs_in_for_other_processes(crm):
    with pytest.raises(MCPLoginRequiredError, match="'crm'. It needs a login") as raised:
        drive(MCP(crm.url, id="crm"))
    assert (crm.authorizations, Path("data").exists()) == ([], False)
    browser = shlex.join([sys.executable, "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"])
    command = [sys.executable, "-m", "turnbuckle", *advised(raised.value)]
    ran = subprocess.run(
        command, env={**os.environ, "BROWSER": f"{browser} %s"}, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stderr.endswith("Logged in.\n")) == (0, True), ran.stderr
    assert use(MCP(crm.url), "whoami").content == "ann"
    assert not any(token in ran.stdout + ran.stderr for token in crm.issued)


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_a_token_that_expires_is_renewed_and_the_call_runs_once(crm, path):
    def expire() -> None:
        crm.access.clear()

    run = drive(logged_in(f"{crm.origin}/{path}"), WHOAMI, ("expire", {}), WHOAMI, tools=[expire])
    assert [result.content for result in results(run)[::2]] == ["ann", "ann"]
    assert (crm.grants, crm.ran) == (["authorization_code", "refresh_token"], ["whoami"] * 2)


async def test_connections_that_share_a_login_renew_it_once(crm):
    await MCP(crm.url).login()
    crm.access.clear()
    agents = [Agent(calling(WHOAMI), capabilities=[MCP(crm.url)]) for _ in range(4)]
    runs = await asyncio.gather(*(agent.run("Go.") for agent in agents))
    assert [results(run)[0].content for run in runs] == ["ann"] * 4
    assert crm.grants.count("refresh_token") == 1


def test_a_login_that_is_revoked_fails_the_call_without_doubt_until_the_next_login(crm):
    with logged_in(crm.url) as mcp:
        crm.access.clear()
        crm.refresh.clear()
        run = drive(mcp, WHOAMI)
        assert (run.receipts[0].status, crm.ran) == ("failed", [])
        assert main(advised(results(run)[0].content)) == 0
        assert use(mcp, "whoami").content == "ann"


def test_a_call_that_needs_more_scopes_says_how_to_get_them(crm):
    mcp = logged_in(crm.url)
    run = drive(mcp, ("erase", {}))
    assert (run.receipts[0].status, crm.ran) == ("failed", [])
    assert main(advised(results(run)[0].content)) == 0
    assert use(mcp, "erase").content == "Erased."
    assert [asked["scope"] for asked in crm.authorizations] == ["read", "read write"]


def test_tokens_are_only_in_a_store_that_is_the_owners(crm, caplog):
    caplog.set_level("INFO")
    run = drive(logged_in(crm.url), ("quote", {"fail": False}), ("quote", {"fail": True}), store="agent.db")
    passed, failed = results(run)
    assert (passed.content, "Cannot use [redacted] here." in failed.content) == ("You sent [redacted].", True)
    folder = Path("data/turnbuckle/mcp-logins")
    files = [path for path in Path().rglob("*") if path.is_file()]
    (holder,) = [file for file in files if any(token.encode() in file.read_bytes() for token in crm.issued)]
    assert (holder.parent, Path("agent.db") in files) == (folder, True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, holder)] == [0o700, 0o600]
    # The test's own server logs in this process too, and quotes its tool's error.
    logged = [record.getMessage() for record in caplog.records if not record.name.startswith("mcp.server")]
    assert logged
    assert not any(token in message for message in logged for token in crm.issued)


def test_a_store_that_others_can_open_is_refused(crm):
    mcp = logged_in(crm.url, login_store="logins")
    Path("logins").chmod(0o755)
    for attempt in (lambda: drive(mcp), mcp.login_sync):
        with pytest.raises(MCPConnectionError, match="Other users can open.*chmod 700 /"):
            attempt()


def test_logging_out_revokes_and_deletes(crm, capsys):
    with logged_in(crm.url) as mcp:
        assert [main(["mcp", "logout", crm.url]) for _ in range(2)] == [0, 0]
        assert "needs a login" in use(mcp, "whoami").content
    assert capsys.readouterr().err.endswith("deleted and revoked.\nThere was no login.\n")
    stored = b"".join(file.read_bytes() for file in Path("data/turnbuckle/mcp-logins").iterdir())
    assert (crm.refresh, [token for token in crm.issued if token.encode() in stored]) == ({}, [])


def test_a_declined_login_keeps_the_one_before(crm):
    mcp = logged_in(crm.url)
    crm.user = None
    with pytest.raises(MCPConnectionError, match="Cannot log in to the MCP server 'crm'.*access_denied"):
        mcp.login_sync()
    assert use(mcp, "whoami").content == "ann"


def test_a_store_of_ones_own_and_switching_oauth_off(crm):
    assert use(logged_in(crm.url, login_store=InMemoryOAuthStore()), "whoami").content == "ann"
    assert not Path("data").exists()
    logged_in(crm.url)
    for options in ({"oauth": False}, {"authorization_token": "my-own-token"}):
        with pytest.raises(MCPConnectionError, match="HTTP 401. Check authorization_token"):
            drive(MCP(crm.url, **options))
        with pytest.raises(UserError, match="takes no login"):
            MCP(crm.url, **options).login_sync()


def test_a_registered_client_in_a_config_file(crm):
    crm.registers = False
    with pytest.raises(MCPConnectionError, match="give its client_id and redirect_uri"):
        MCP(crm.url).login_sync()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    entry = {"url": crm.url, "oauth": {"clientId": "desk", "callbackPort": port, "scopes": "read write"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"my crm": entry}}))
    with pytest.raises(MCPLoginRequiredError) as raised:
        drive(MCP(config="mcp.json"))
    assert main(advised(raised.value)) == 0
    (asked,) = crm.authorizations
    assert (asked["client_id"], asked["redirect_uri"]) == ("desk", f"http://localhost:{port}/callback")
    crm.access.clear()
    assert use(MCP(config="mcp.json"), "my_crm_erase").content == "Erased."


def test_the_mcp_server_does_not_choose_where_a_secret_goes(crm):
    with pytest.raises(UserError, match=f"names '{crm.origin}' as its authorization server"):
        logged_in(crm.url, oauth=MCPOAuth(client_id="desk", client_secret=SERVICE_SECRET))
    assert (crm.authorizations, crm.grants) == ([], [])


def test_a_login_through_a_spec_uses_its_settings_and_store(crm, monkeypatch, capsys):
    options = f"url: '{crm.url}', id: crm, login_store: logins, oauth: {{client_id: desk, scopes: [write]}}"
    Path("app").mkdir()
    Path("app/agent.yaml").write_text(f"model: test\ncapabilities:\n- MCP: {{{options}}}")
    assert main(["mcp", "login", "crn", "--agent", "app/agent.yaml"]) == 2
    assert "Did you mean 'crm'" in capsys.readouterr().err
    monkeypatch.setattr("webbrowser.open", None)
    monkeypatch.setattr("turnbuckle.cli._mcp.say", lambda text: "open" in text and browse(text.split()[-1]))
    assert main(["mcp", "login", "--agent", "app/agent.yaml", "--no-browser"]) == 0
    agent = load_agent("app/agent.yaml")
    agent.model = calling(("erase", {}))
    assert (results(agent.run_sync("Go."))[0].content, Path("app/logins").is_dir()) == ("Erased.", True)


def test_a_service_keeps_its_token_in_memory_until_it_expires(crm):
    mcp = MCP(crm.url, oauth=as_service(crm))
    assert [use(mcp, "whoami").content for _ in range(2)] == ["billing"] * 2
    assert len(crm.grants) == 1
    crm.access.clear()
    assert use(mcp, "whoami").content == "billing"
    assert (len(crm.grants), Path("data").exists()) == (2, False)


def test_a_service_in_a_spec_and_in_a_config_file(crm, monkeypatch):
    monkeypatch.setenv("CRM_SECRET", SERVICE_SECRET)
    oauth = {"grant": "client_credentials", "issuer": crm.origin, "client_id": "billing"}
    entry = {"url": crm.url, "oauth": {**oauth, "client_secret": "${CRM_SECRET}"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"crm": entry}}))
    spec = {"capabilities": [{"MCP": entry}, {"MCP": {"config": "mcp.json"}}]}
    run = Agent.from_spec(spec, model=calling(WHOAMI, ("crm_whoami", {}))).run_sync("Go.")
    assert [result.content for result in results(run)] == ["billing"] * 2


def test_a_wrong_secret_is_explained_and_not_shown(crm):
    oauth = as_service(crm, "a-wrong-one")
    with pytest.raises(MCPConnectionError, match="invalid_client") as raised:
        drive(MCP(crm.url, oauth=oauth))
    assert "a-wrong-one" not in f"{raised.value} {raised.value.__context__} {oauth!r}"


def who_is(mcp, tenant):
    agent = Agent(calling(WHOAMI), capabilities=[mcp])
    (result,) = results(agent.run_sync("Go.", principal=Principal("someone", tenant=tenant)))
    return result.content


def test_each_tenant_has_only_its_own_login(crm):
    for tenant, crm.user in (("acme", "ann"), ("globex", "gil")):
        assert main(["mcp", "login", crm.url, "--tenant", tenant]) == 0
    with MCP(crm.url) as mcp:
        assert [who_is(mcp, tenant) for tenant in ("acme", "globex", "acme")] == ["ann", "gil", "ann"]
        with pytest.raises(MCPLoginRequiredError):
            drive(mcp)
        crm.user = "operator"
        mcp.login_sync()
        with pytest.raises(MCPLoginRequiredError, match="--tenant 'no tenant'"):
            who_is(mcp, "no tenant")
        assert mcp.logout_sync(tenant="acme") == "revoked"
        assert "--tenant acme" in who_is(mcp, "acme")
        assert [who_is(mcp, "globex"), who_is(mcp, None)] == ["gil", "operator"]
