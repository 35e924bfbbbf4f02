import json

import pytest

from tests.capabilities.workspace.driving import calling, drive, results
from turnbuckle import Agent
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import MCP
from turnbuckle.capabilities._mcp.servers import read_servers
from turnbuckle.exceptions import CapabilityValidationError, UserError

SERVERS = {
    "café": {"command": "npx", "args": ["-y", "a,]", "/* b */", "8080"], "env": {"DEBUG": "true"}},
    "web": {"url": "https://example.com/mcp", "headers": {"X-Team": "blue"}},
}
CLEAN = json.dumps({"mcpServers": SERVERS}, indent=2, ensure_ascii=False)


def read(folder, content):
    (folder / "mcp.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return [server.resolved() for server in read_servers(folder / "mcp.json")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "// Mine\n" + CLEAN.replace('"web":', '/* it\'s "remote"\n */ "web":'),
        CLEAN.replace('"8080"', '"8080", // the port').replace('"blue"', '"blue",'),
        CLEAN.replace('"8080"', "8080").replace('"true"', "true"),
        CLEAN.replace("  ", "\u00a0 "),
        CLEAN.replace('"url"', '"serverUrl"').replace('"command"', '"type": "stdio", "command"'),
        CLEAN.replace("blue", "${NO_SUCH_TEAM:-blue}"),
        json.dumps({"inputs": [], "servers": SERVERS}),
        json.dumps({"editor.fontSize": 12, "mcp": {"servers": SERVERS}}),
        json.dumps(SERVERS),
        json.dumps({"mcpServers": {**SERVERS, "off": {"command": "x", "disabled": True}}}),
        json.dumps({**SERVERS, "café": {"command": "npx -y a,] '/* b */' 8080", "env": {"DEBUG": True}}}),
    ],
    ids=range(15),
)
def test_files_as_people_save_them(tmp_path, content):
    local, web = read(tmp_path, content)
    assert (local.name, local.command, local.cwd) == ("café", "npx", str(tmp_path))
    assert (local.args, local.env) == (("-y", "a,]", "/* b */", "8080"), {"DEBUG": "true"})
    assert (web.name, web.url, web.headers) == ("web", "https://example.com/mcp", {"X-Team": "blue"})


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "mcp.json:1:1: this is not valid JSON"),
        (CLEAN.replace('"npx",', '"npx"'), "mcp.json:5:7: this is not valid JSON"),
        ("[]", "must look like"),
        ('{"mcpServers": {}}', "names no MCP server"),
        ('{"mcpservers": {"a": {"command": "x"}}}', 'needs either "command" or "url"'),
        (CLEAN.replace('"web"', '"café"'), "gives 'café' twice"),
        ('{"a": {"command": "x", "args": "-y b"}}', '"args" as a list'),
        ('{"a": {"command": "x", "env": ["A=1"]}}', "needs 'env' like"),
        ('{"a": {"command": [["x"]]}}', "needs text in 'command'"),
        ('{"a": {"url": "x", "type": "htp"}}', "Did you mean 'http'"),
        ('{"a": {"url": "example.com"}}', "needs a url like"),
        (CLEAN.replace("blue", "${env:NO_SUCH_TEAM}"), "'web' needs the variable NO_SUCH_TEAM"),
        (CLEAN.replace("blue", "${input:team}"), "'web' needs the variable MCP_INPUT_TEAM"),
        (CLEAN.replace("blue", "a\\r\\nX-Other: b"), "one line of ASCII"),
        ("[" * 100_000, "nested too deeply"),
        (b"\0\1\2\3", "must be JSON"),
    ],
    ids=range(16),
)
def test_a_broken_file_is_explained(tmp_path, content, said):
    with pytest.raises(UserError, match=said):
        read(tmp_path, content)


def test_an_editors_folder_stands_for_its_project(tmp_path):
    (tmp_path / ".vscode").mkdir()
    (server,) = read(tmp_path / ".vscode", '{"a": {"command": "x", "args": ["${workspaceFolder}/data"]}}')
    assert (server.cwd, server.args) == (str(tmp_path), (f"{tmp_path}/data",))


@pytest.mark.slow
def test_a_spec_names_the_file_and_a_variable_is_read_when_it_connects(plain, tmp_path, monkeypatch):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"one": plain.entry(NAME="${WHO}")}}))
    (tmp_path / "agent.yaml").write_text("model: test\ncapabilities:\n- MCP: {config: mcp.json}")
    agent = load_agent(tmp_path / "agent.yaml")
    agent.model = calling(("one_lookup", {}))
    monkeypatch.setenv("WHO", "late")
    assert results(agent.run_sync("Go."))[0].content == "late ran lookup"


@pytest.mark.slow
def test_a_files_own_filters_hold(plain, tmp_path):
    seen = []
    servers = {
        "a": {**plain.entry(), "includeTools": ["lookup", "wipe"], "excludeTools": ["wipe"]},
        "b": {**plain.entry(), "disabledTools": ["wipe", "die", "reply", "hang", "grow", "lookup"]},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    drive(MCP(config=tmp_path / "mcp.json"), seen=seen)
    assert [tool.name for tool in seen[0].function_tools] == ["a_lookup", "b_setting"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "exactly one of"),
        ({"url": "https://example.com", "command": "x"}, "exactly one of"),
        ({"url": "server.py"}, "needs a url like"),
        ({"config": "no-such.json"}, "Cannot read the MCP configuration"),
        ({"command": "x", "args": "-y z"}, "a list"),
        ({"command": "x", "native": True}, "native only with url="),
        ({"url": "https://example.com", "env": {"A": "1"}}, "env only with command="),
        ({"url": "https://example.com", "native": True, "blocked_tools": ["a"]}, "use allowed_tools"),
        ({"command": "x", "tool_prefix": True}, "only with id="),
        ({"command": "x", "timeout": -1}, "above zero"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(UserError, match=said):
        MCP(**options)


def test_unnamed_servers_get_names_of_their_own_without_secrets():
    made = [
        MCP(command="npx", args=["a"]),
        MCP(command="npx", args=["b"]),
        MCP("https://example.com/s3cret/mcp"),
    ]
    assert len(set(map(repr, made))) == 3
    assert repr(made[0]) == repr(MCP(command="npx", args=["a"]))
    assert "s3cret" not in repr(made)


def test_it_needs_its_feature():
    with pytest.raises(CapabilityValidationError, match="mcp_tools, needed by the capability MCP"):
        Agent("test", capabilities=[MCP(command="x")], runtime="plugin-harness")
