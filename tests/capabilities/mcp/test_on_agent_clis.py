import pytest

from tests.runtimes.clis.rig import rig
from turnbuckle.capabilities import CodeExecution

__all__ = ["rig"]


@pytest.mark.slow
def test_a_server_and_code_work_through_the_bridge(rig, plain):
    rig.api.add(rig.call("lookup"), rig.call("run_code", code="(await lookup()).upper()"), "Done.")
    run = rig.agent(capabilities=[plain(), CodeExecution()]).run_sync("Go.")
    assert [(r.tool_name, r.status) for r in run.receipts] == [
        ("lookup", "passed"),
        ("lookup", "passed"),
        ("run_code", "passed"),
    ]
    assert "Look before you leap." in rig.heard(0)
    assert "PLAIN RAN LOOKUP" in rig.heard()
