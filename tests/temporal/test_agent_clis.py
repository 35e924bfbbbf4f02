"""A real agent CLI as the runtime of a turn on Temporal."""

import pytest

from tests.runtimes.clis.rig import on, rig  # noqa: F401
from turnbuckle import tool
from turnbuckle.temporal import TemporalWorker

pytestmark = pytest.mark.slow


@on("claude-code")
async def test_a_turn_on_a_cli_waits_and_goes_on_at_another_worker(temporal, rig, tmp_path):  # noqa: F811
    refunds = []

    @tool(requires_approval=True)
    def refund(order: str) -> str:
        """Refund an order."""
        refunds.append(order)
        return "money sent"

    rig.api.add(rig.call("refund", order="A-17"), "Done.")
    agent = rig.agent(name="shop", tools=[refund], store=tmp_path / "shop.db")
    async with TemporalWorker(temporal, [agent]):
        session = await temporal.submit("shop", "Refund A-17")
        [call] = (await temporal.wait(session)).pending
    async with TemporalWorker(temporal, [agent]):
        await temporal.answer(session, {call.id: True})
        assert (await temporal.wait(session)).output == "Done."
    assert refunds == ["A-17"]
    assert "money sent" in rig.heard()
