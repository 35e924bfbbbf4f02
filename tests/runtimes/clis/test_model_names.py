import pytest

from tests.runtimes.clis.rig import on

pytestmark = pytest.mark.slow


@on("codex")
async def test_a_gateways_name_for_a_model_reaches_the_cli_whole(rig):
    rig.api.respond(lambda request: "Hello.")
    await rig.agent(model="deepseek/deepseek-chat").run("Hi.")
    assert rig.api.requests[0].model == "deepseek/deepseek-chat"
