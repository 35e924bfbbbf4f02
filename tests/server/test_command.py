"""`turnbuckle serve`, as a process that is stopped, killed and fuzzed."""

import asyncio
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.support import SHOP, TOKENS, TOKENS_TEXT, command, status_is, until

pytestmark = pytest.mark.slow

PROGRAMS = Path(sys.executable).parent
FUZZ_SHARES = 6


@pytest.fixture
async def warehouse(tmp_path, monkeypatch):
    """Gives the two ends of a connection for each `ship` call, which runs until it is sent a line."""
    monkeypatch.chdir(tmp_path)
    calls = asyncio.Queue()
    server = await asyncio.start_unix_server(lambda *ends: calls.put_nowait(ends), "warehouse")
    yield calls
    server.close()


async def test_with_no_token_given_one_is_made_and_shown_once(tmp_path):
    (tmp_path / "helper.yaml").write_text("model: test\n")
    async with command(tmp_path, "helper.yaml", "--store", "memory", tokens=None) as client:
        [secret] = re.findall(r"Token.*: (\S{32})\n", client.said)
        assert client.url.startswith("http://127.0.0.1:")
        await client.get("me", expect=401)
        me = await client.send("GET", "/v1/me", headers={"Authorization": f"Bearer {secret}"})
        assert me == {"name": "owner", "scopes": ["read", "run", "approve"], "agents": ["helper"]}
        client.process.terminate()
        assert (await client.process.stderr.read(), await client.process.wait()) == (b"", 0)


async def test_tokens_from_a_file_and_deps_from_a_function(tmp_path):
    text = f"# who may do what\r\n\r\n app:Run:{TOKENS['app'].secret}  # the shop\r\n"
    (tmp_path / "tokens").write_text(text, encoding="utf-8-sig")
    options = ("--store", "memory", "--tokens", "tokens", "--deps", SHOP.replace(":agent", ":caller"))
    async with command(tmp_path, SHOP, *options) as client:
        assert (await client.turn("whoami", by="app"))["output"] == "app"
        await client.get("me", by="ops", expect=401)


@pytest.mark.parametrize(("signals", "status"), [(1, "completed"), (2, "cancelled")])
async def test_a_signal_lets_the_running_tool_finish_and_a_second_does_not(
    tmp_path, warehouse, signals, status
):
    async with command(tmp_path, SHOP, "--store", "shop.db", "--grace", "100") as client:
        await client.turn("ship", wait=False)
        reader, writer = await warehouse.get()
        assert await reader.readline() == b"no tokens\n"
        async with client.stream(follow="true") as events:
            client.process.terminate()
            assert b"Waiting" in await client.process.stderr.readline()
            await client.turn("say hi", "new", expect=503)
            client.process.terminate() if signals == 2 else writer.write(b"\n")
            await until(events, status_is(status))
        assert await client.process.wait() == 0
    assert (tmp_path / "shipments").exists() == (status == "completed")


async def test_after_a_kill_the_inbox_asks_what_became_of_the_call(tmp_path, warehouse):
    async with command(tmp_path, SHOP, "--store", "shop.db") as client:
        await client.turn("ship", wait=False)
        await warehouse.get()
    async with command(tmp_path, SHOP, "--store", "shop.db") as client:
        [waiting] = (await client.get("pending"))["sessions"]
        [call] = waiting["calls"]
        assert (call["kind"], call["tool_name"]) == ("outcome_unknown", "ship")
        session = await client.answer(call, {"kind": "outcome", "value": "It left at noon."}, by="lead")
        assert session["output"] == "It left at noon."
        [chain] = (await client.get("receipts"))["chains"]
        assert [receipt["status"] for receipt in chain["receipts"]] == ["unknown"]
        answers = [event.data["answer"] for event in await client.events() if "answer" in event.data]
        assert answers == [{"kind": "outcome", "value": "It left at noon.", "by": "lead"}]
    assert warehouse.empty()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [("ops:a-secret-0123456789", "Token 1"), ("# none", "no token"), (None, "Cannot listen")],
)
def test_a_mistake_is_explained(tmp_path, tokens, message):
    (tmp_path / "tokens").write_text(tokens or f"ops:run:{TOKENS['ops'].secret}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--store", "memory", "--tokens", "tokens", "--port", str(taken.getsockname()[1])]
        done = subprocess.run(
            [PROGRAMS / "turnbuckle", "serve", SHOP, *options], cwd=tmp_path, capture_output=True, text=True
        )
    assert done.returncode == 2
    assert message in done.stderr
    assert "0123456789" not in done.stderr


@pytest.mark.parametrize("share", range(FUZZ_SHARES))
async def test_schemathesis_finds_no_server_error(tmp_path, share):
    """Half of the ids and prompts that it sends are real ones, so that it gets past the first refusal.

    Each test takes its share of the operations, so that none comes near the time limit.
    """
    (tmp_path / "policy.yaml").write_text("grants: [{effect: notes.write}]")
    options = ("--store", "shop.db", "--policy", "policy.yaml")
    secret = "fuzzer-secret-0123456789"
    tokens = f"{TOKENS_TEXT} fuzzer:run,approve,erase:{secret}"
    async with command(tmp_path, SHOP, *options, tokens=tokens) as client:
        await client.turn("say hi", "done")
        await client.turn("refund A B", "waits")
        await client.turn("hand A", "handed")
        await client.answer((await client.turn("refund C", "paid"))["pending"][0], session_id="paid")
        await client.turn("fail", "failed")
        (tmp_path / "schemathesis.toml").write_text("""
            [dictionaries]
            sessions.values = ["done", "waits", "handed", "paid", "failed"]
            prompts.values = ["refund A", "hand B", "fail", "say hi"]
            [parameters]
            "query.session_id" = { dictionary = "sessions", probability = 0.5 }
            "body.session_id" = { dictionary = "sessions", probability = 0.5 }
            "body.prompt" = { dictionary = "prompts", probability = 0.5 }
            "query.follow" = false
        """)
        paths = (await client.send("GET", "/openapi.json"))["paths"]
        operations = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
        chosen = operations[share::FUZZ_SHARES]
        checks = (
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        )
        fuzzer = await asyncio.create_subprocess_exec(
            *(PROGRAMS / "schemathesis", "run", f"{client.url}/openapi.json", "--checks", checks),
            *("--header", f"Authorization: Bearer {secret}", "--seed", "1", "--no-color"),
            *("--max-examples", "15", "--phases", "coverage,fuzzing"),
            *(f"--include-name={name}" for name in chosen),
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        report = (await fuzzer.communicate())[0].decode()
    print(report)
    assert fuzzer.returncode == 0
    assert f"Tested: {len(chosen)}\n" in report
