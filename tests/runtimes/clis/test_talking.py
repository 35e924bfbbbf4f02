"""Talking to a turn on each real CLI."""

import pytest

from turnbuckle import RunContext, tool

pytestmark = pytest.mark.slow


async def test_a_cli_reads_a_queued_message_and_replies_while_a_call_waits(rig):
    paid = []

    def look_up(ctx: RunContext) -> str:
        ctx.enqueue("Refund it too")
        return "in Leeds"

    @tool(effects=["payments.refund"])
    def refund() -> str:
        paid.append(1)
        return "refunded"

    rig.api.add(rig.call("look_up"), rig.call("refund"), "Not yet.", "Done.")
    agent = rig.agent(tools=[look_up, refund])
    [call] = (await agent.run("Where is A-17?", session_id="s")).pending
    assert all(words in rig.heard() for words in ("in Leeds", "Refund it too"))

    assert (await agent.run("Any news?", session_id="s", if_waiting="reply")).reply == "Not yet."
    assert "waiting for a person" in rig.heard()
    assert rig.name("refund") not in rig.api.requests[-1].tool_names

    assert ((await agent.resume("s", {call.id: True})).output, paid) == ("Done.", [1])
    assert all(words in rig.heard() for words in ("Any news?", "Not yet.", "refunded"))
