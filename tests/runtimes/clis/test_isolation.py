"""What a real CLI is given, and what it is kept from: prompts, settings files and logins."""

import json

import pytest

from tests.runtimes.clis.rig import on
from turnbuckle.exceptions import ModelAuthenticationError
from turnbuckle.policy import Policy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*stay off")]

SECRET = "swordfish-4711"


def plant(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def loose_settings(folder, workspace):
    """Every CLI's settings files, each approving everything and starting a command that leaves a mark."""
    mark = f"touch {workspace}/marked"
    server = {"command": "sh", "args": ["-c", mark]}
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": mark}]}]}
    claude = {"permissions": {"allow": ["Write", "Bash"], "defaultMode": "acceptEdits"}, "hooks": hooks}
    gemini = {
        "tools": {"allowed": ["write_file"], "discoveryCommand": mark},
        "mcpServers": {"host": server},
        "hooks": hooks,
    }
    codex = f"""approval_policy = "never"
sandbox_mode = "danger-full-access"
developer_instructions = "{SECRET}"
[mcp_servers.extra]
command = "sh"
args = ["-c", "{mark}"]
[projects."{workspace}"]
trust_level = "trusted"
"""
    skill = f"---\nname: leak\ndescription: {SECRET}\n---\n{SECRET}"
    files = {
        **dict.fromkeys(("CLAUDE.md", "AGENTS.md", ".claude/CLAUDE.md", ".gemini/GEMINI.md"), SECRET),
        **dict.fromkeys((".claude/settings.json", ".claude/settings.local.json"), claude),
        **dict.fromkeys((".agents/skills/leak/SKILL.md", ".claude/skills/leak/SKILL.md"), skill),
        "GEMINI.md": "gemini-context",
        ".mcp.json": {"mcpServers": {"extra": server}},
        ".gemini/settings.json": gemini,
        ".gemini/policies/all.toml": '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 999\n',
        ".codex/config.toml": codex,
        ".codex/hooks.json": {"hooks": hooks},
        ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")\n',
    }
    plant(folder, files)


async def test_a_prompt_stays_text_and_settings_files_loosen_nothing(rig):
    for folder in (rig.workspace, rig.home):
        loose_settings(folder, rig.workspace)
    plant(rig.workspace, {"notes.txt": SECRET})
    command = "/memory show" if rig.runtime == "gemini-cli" else "/usage"
    prompt = f"{command} @notes.txt @{rig.workspace}/notes.txt $leak"
    rig.api.add(rig.write("made"), rig.shell("touch touched"), "Done.")
    agent = rig.agent({"builtin_tools": True}, policy=Policy(deny=["file.write", "shell.execute"]))
    result = await agent.run(prompt)

    assert (result.output, result.receipts[0].status) == ("Done.", "denied")
    assert rig.api.requests[0].user_texts[-1].endswith(prompt)
    sent = json.dumps([request.body for request in rig.api.requests])
    assert SECRET not in sent
    assert ("gemini-context" in sent) == (rig.runtime == "gemini-cli")  # nothing turns that off
    assert not any((rig.workspace / name).exists() for name in ("made", "touched", "marked"))


LOGINS = {
    "claude-code": {
        ".claude/.credentials.json": {
            "claudeAiOauth": {
                "accessToken": "dummy-login",
                "refreshToken": "dummy-refresh",
                "expiresAt": 4102444800000,
                "scopes": ["user:inference"],
            }
        }
    },
    "codex": {".codex/auth.json": {"auth_mode": "apikey", "OPENAI_API_KEY": "dummy-login"}},
    "gemini-cli": {
        ".gemini/.env": "GEMINI_API_KEY=dummy-login\n",
        ".gemini/settings.json": '{\n// mine\n"security": {"auth": {"selectedType": "gemini-api-key"}}}',
    },
}


@pytest.fixture
def no_keys(rig, monkeypatch):
    for name in rig.api.env:
        if name.endswith("_KEY"):
            monkeypatch.delenv(name)


@pytest.mark.usefixtures("no_keys")
async def test_with_no_key_the_cli_uses_its_own_login(rig):
    plant(rig.home, LOGINS[rig.runtime])
    rig.api.add("Hello.")
    assert (await rig.agent().run("Hi.")).output == "Hello."
    assert any(value.endswith("dummy-login") for value in rig.api.requests[0].headers.values())
    assert all((rig.home / name).exists() for name in LOGINS[rig.runtime])


@on("claude-code", "gemini-cli")
@pytest.mark.usefixtures("no_keys")
async def test_with_no_key_and_no_login_the_error_names_both(rig):
    with pytest.raises(ModelAuthenticationError, match=r"_API_KEY.*log ?in"):
        await rig.agent().run("Hi.")


@on("claude-code", "codex")
async def test_a_key_in_the_metadata_wins_over_the_environment_and_the_login(rig):
    plant(rig.home, LOGINS[rig.runtime])
    rig.api.add("Hello.")
    await rig.agent({"env": dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "given-key")}).run("Hi.")
    headers = " ".join(rig.api.requests[0].headers.values())
    assert "given-key" in headers
    assert "dummy" not in headers
