"""The MCP settings of the common editors and agent CLIs."""

import json

import pytest

from tests.capabilities.workspace.driving import drive, names, use
from turnbuckle.capabilities import MCP
from turnbuckle.capabilities._mcp.servers import read_servers
from turnbuckle.exceptions import TurnbuckleWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")

URL = "https://example.com/mcp"
PROGRAM = {"command": "npx", "args": ["-y", "files"], "env": {"KEY": "${TOKEN}"}}
REMOTE = {"url": URL, "headers": {"Authorization": "Bearer ${TOKEN}"}}
CODEX = f"""
model = "any"

[mcp_servers.files]
command = "npx"
args = ["-y", "files"]
env = {{ KEY = "t0ken" }}
startup_timeout_sec = 20

[mcp_servers.web]
url = "{URL}"
bearer_token_env_var = "TOKEN"

[mcp_servers.off]
command = "x"
enabled = false
"""
SETTINGS = {
    ".mcp.json": {"mcpServers": {"files": {"type": "stdio", **PROGRAM}, "web": {"type": "http", **REMOTE}}},
    ".vscode/mcp.json": {
        "inputs": [{"id": "key", "type": "promptString", "default": "t0ken"}],
        "servers": {"files": {**PROGRAM, "env": {"KEY": "${input:key}"}, "gallery": True}, "web": REMOTE},
    },
    ".cursor/mcp.json": {"mcpServers": {"files": {**PROGRAM, "env": {}, "envFile": ".env"}, "web": REMOTE}},
    ".gemini/settings.json": {
        "mcp": {"excluded": ["off"]},
        "mcpServers": {
            "files": {**PROGRAM, "env": {"KEY": "$TOKEN"}, "trust": True},
            "web": {"httpUrl": URL, "headers": REMOTE["headers"]},
            "off": PROGRAM,
        },
    },
    ".zed/settings.json": {
        "theme": "dark",
        "context_servers": {
            "files": {"command": {"path": "npx", "args": PROGRAM["args"], "env": PROGRAM["env"]}},
            "web": REMOTE,
        },
    },
    ".codex/config.toml": CODEX,
    "mcp-config.json": {
        "mcpServers": {"files": {"type": "local", "tools": ["*"], **PROGRAM}, "web": {"tools": "*", **REMOTE}}
    },
    "cline_mcp_settings.json": {
        "mcpServers": {
            "files": {**PROGRAM, "autoApprove": ["read"], "disabled": False, "timeout": 60},
            "web": {"transportType": "streamableHttp", **REMOTE},
        }
    },
    "opencode.json": {
        "$schema": "https://opencode.ai/config.json",
        "mcp": {
            "files": {
                "type": "local",
                "command": ["npx", "-y", "files"],
                "environment": {"KEY": "{env:TOKEN}"},
            },
            "web": {"type": "remote", "url": URL, "headers": {"Authorization": "Bearer {env:TOKEN}"}},
        },
    },
}


def saved(folder, content, name="mcp.json"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


@pytest.mark.parametrize("name", SETTINGS)
def test_each_editors_file_gives_the_same_servers(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TOKEN", "t0ken")
    (tmp_path / ".env").write_text('# Mine\r\nexport KEY="t0ken"\r\n', encoding="utf-8-sig")
    files, web = (server.resolved() for server in read_servers(saved(tmp_path, SETTINGS[name], name)))
    assert (files.command, files.args, files.env) == ("npx", ("-y", "files"), {"KEY": "t0ken"})
    assert (files.cwd, files.allowed) == (str(tmp_path), None)
    assert (web.url, web.headers, web.allowed) == (URL, {"Authorization": "Bearer t0ken"}, None)


@pytest.mark.parametrize("blank", [{"url": ""}, {"command": " "}, {"settings": {}}, "A note", None])
def test_an_entry_with_no_address_is_left_out(tmp_path, blank):
    with pytest.warns(TurnbuckleWarning, match="'later'.*left out"):
        mcp = MCP(config=saved(tmp_path, {"mcpServers": {"later": blank, "web": REMOTE}}))
    assert mcp.server_names == ("web",)


@pytest.mark.parametrize("port", ["eighty", 80.5, float("nan")])
def test_a_callback_port_is_a_whole_number(tmp_path, port):
    with pytest.raises(UserError, match='"callbackPort" as a whole number'):
        MCP(config=saved(tmp_path, {"mcpServers": {"web": {"url": URL, "oauth": {"callbackPort": port}}}}))


@pytest.mark.slow
def test_the_advice_for_an_input_can_be_followed(plain, tmp_path, monkeypatch):
    mcp = MCP(config=saved(tmp_path, {"servers": {"a": plain.entry(NAME="${input:api-key}")}}))
    with pytest.raises(UserError, match="needs the variable MCP_INPUT_API_KEY to be set"):
        drive(mcp)
    monkeypatch.setenv("MCP_INPUT_API_KEY", "given")
    assert use(mcp, "a_lookup").content == "given ran lookup"


@pytest.mark.slow
def test_every_list_of_tools_is_honoured(plain, tmp_path):
    limits = {
        "a": {"tools": ["lookup"]},
        "b": {"tools": []},
        "c": {"enabled_tools": ["lookup", "wipe"], "disabled_tools": ["wipe"]},
        "d": {"tools": "grow, wipe", "includeTools": ["grow", "lookup"]},
        "e": {"allowedTools": ["hang"]},
    }
    seen, servers = [], {name: {**plain.entry(), **limit} for name, limit in limits.items()}
    drive(MCP(config=saved(tmp_path, {"mcpServers": servers})), seen=seen)
    assert names(seen[0]) == ["a_lookup", "c_lookup", "d_grow", "e_hang"]


@pytest.mark.slow
def test_a_misspelt_tool_in_a_files_filter_gets_a_warning(plain, tmp_path):
    config = saved(tmp_path, {"mcpServers": {"a": {**plain.entry(), "excludeTools": ["wipee"]}}})
    with pytest.warns(TurnbuckleWarning, match="'wipee'.*Did you mean 'wipe'"):
        drive(MCP(config=config))


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"excludeTool": ["erase"]}, "'excludeTool', which is ignored. Did you mean 'excludeTools'"),
        ({"readOnly": True}, "'readOnly', which is ignored"),
        ({"oauth": {"audience": "crm"}}, "in its OAuth settings, has the key 'audience'"),
        ({"tools": [{"name": "find"}]}, "limit nothing"),
    ],
)
def test_a_key_that_is_not_understood_gets_a_warning(tmp_path, more, said):
    with pytest.warns(TurnbuckleWarning, match=said):
        MCP(config=saved(tmp_path, {"mcpServers": {"web": {**REMOTE, **more}}}))
