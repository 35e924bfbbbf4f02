"""Servers stay up for as long as their capability is entered."""

import asyncio
import os
import signal

import pytest

from tests.capabilities.workspace.driving import Lifeline, calling, results
from turnbuckle import Agent
from turnbuckle.exceptions import MCPConnectionError

pytestmark = pytest.mark.slow


async def last_result(mcp, *calls):
    return results(await Agent(calling(*calls), capabilities=[mcp]).run("Go."))[-1].content


async def test_a_server_stops_only_when_its_last_holder_leaves_and_can_be_held_again(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    mcp = plain(env={"LIFELINE": line.path})
    for _ in range(2):
        async with mcp:
            async with mcp:
                await last_result(mcp, ("lookup", {}))
            await last_result(mcp, ("lookup", {}))
        assert (line.read(), line.read(patience=0)) == (b"up", b"")
    line.wait_for_end()
    assert plain.log == ["start", "lookup", "lookup"] * 2


async def test_a_held_server_that_is_killed_between_turns_is_started_again(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    async with plain("pid", env={"LIFELINE": line.path}) as mcp:
        os.kill(int(await last_result(mcp, ("pid", {}))), signal.SIGKILL)
        while await asyncio.to_thread(line.read):
            pass
        for _ in range(2):
            assert await last_result(mcp, ("lookup", {})) == "plain ran lookup"
    line.wait_for_end()
    assert plain.log == ["start", "pid", "start", "lookup", "lookup"]


async def test_a_deferred_server_that_is_held_starts_when_it_is_first_loaded_and_stays(plain):
    async with plain(description="Looks up.", defer_loading=True) as mcp:
        assert plain.log == []
        for _ in range(2):
            await last_result(mcp, ("load_capability", {"id": "plain"}), ("lookup", {}))
    assert plain.log == ["start", "lookup", "lookup"]


async def test_an_entry_that_fails_holds_nothing(plain, tmp_path):
    mcp = plain(cwd=tmp_path / "later")
    with pytest.raises(MCPConnectionError):
        await mcp.__aenter__()
    (tmp_path / "later").mkdir()
    for _ in range(2):
        await last_result(mcp, ("lookup", {}))
    assert plain.log == ["start", "lookup"] * 2
