"""Each cloud's real credential library, against a token service on loopback."""

import asyncio
import os
import pickle
import sys
import threading
import traceback

import pytest

from tests.llm.support import ask, stream
from turnbuckle import Agent
from turnbuckle import exceptions as errors
from turnbuckle.llm import LLM, FallbackModel
from turnbuckle.store import SQLiteStore
from turnbuckle.testing import Call, Error, Reply

pytestmark = pytest.mark.slow

BEDROCK = "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0"
VERTEX = "vertex:gemini-2.5-pro"
AZURE = "azure:gpt-5-mini"
each_cloud = pytest.mark.parametrize("model", [BEDROCK, VERTEX, AZURE])


def refunding(model, api, during_the_call, **options):
    def refund() -> str:
        during_the_call()
        return "refunded"

    api.add(Call("refund"), lambda request: request.tool_results[0])
    return Agent(model, tools=[refund], **options)


@each_cloud
async def test_a_token_near_its_end_is_renewed_before_it_is_refused(api, cloud, model):
    cloud.lifetime = 0

    def expire():
        cloud.revoke_all()
        cloud.lifetime = 3600

    if model == BEDROCK:
        cloud.lifetime = 60  # botocore refuses a credential that is over when it arrives
    result = await refunding(model, api, expire).run("Refund it.")
    assert result.output == "refunded"
    first, second = cloud.tokens_used
    assert first in cloud.revoked
    assert second not in cloud.revoked


@each_cloud
async def test_a_token_that_is_refused_in_the_middle_of_a_turn_is_replaced(api, cloud, model, tmp_path):
    store = SQLiteStore(tmp_path / "store" / "agent.db")
    agent = refunding(model, api, cloud.revoke_all, store=store, model_settings={"max_retries": 0})
    assert (await agent.run("Refund it.")).output == "refunded"
    assert cloud.tokens_used == ["canary-token-1", "canary-token-1", "canary-token-2"]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "store").iterdir() if file.is_file())
    assert b"refunded" in stored
    assert b"canary" not in stored


@each_cloud
async def test_requests_and_models_share_one_login_and_one_renewal(cloud, model):
    await asyncio.gather(*(ask(model) for _ in range(4)))
    assert len(cloud.logins) == 1
    cloud.revoke_all()
    await asyncio.gather(*(stream(model) for _ in range(4)))
    assert len(cloud.logins) == 2


async def test_another_identity_in_the_environment_is_another_login(cloud, monkeypatch):
    await ask(AZURE)
    monkeypatch.setenv("AZURE_CLIENT_ID", "another")
    await ask(AZURE)
    assert [login["client_id"] for login in cloud.logins] == ["client", "another"]


@each_cloud
async def test_an_error_shows_neither_the_first_token_nor_the_renewed_one(cloud, model):
    cloud.revoked |= {"canary-token-1", "canary-token-2"}
    with pytest.raises(
        errors.ModelAuthenticationError, match=r"token \[redacted] has expired.*login"
    ) as caught:
        await ask(model)
    assert cloud.tokens_used == ["canary-token-1", "canary-token-2"]
    assert "canary" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.body)


@each_cloud
async def test_an_error_inside_a_stream_is_masked_too(api, cloud, model):
    api.respond(lambda request: Reply("Half", then=Error(500, "canary-token-1 broke it")))
    events = []
    with pytest.raises(errors.ModelHTTPError, match=r"\[redacted] broke it"):
        await ask(model, emit=events.append, settings={"max_retries": 1})
    assert any(event.event_kind == "stream_reset" for event in events)
    assert "canary" not in repr(events)


@each_cloud
async def test_the_loop_runs_on_during_a_login_and_a_cancelled_request_spoils_no_other(cloud, model):
    arrived, proceed = threading.Event(), threading.Event()

    def hold():
        arrived.set()
        return None if proceed.wait(30) else 400

    cloud.before_login = hold
    cancelled, other = asyncio.create_task(ask(model)), asyncio.create_task(ask(model))
    assert await asyncio.to_thread(arrived.wait, 30)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    proceed.set()
    assert (await other).text
    assert cloud.tokens_used == ["canary-token-1"]


async def test_a_login_that_hangs_times_out_and_is_later_given_up(cloud, monkeypatch):
    arrived, proceed = threading.Event(), threading.Event()
    cloud.before_login = lambda: (arrived.set(), proceed.wait(30), 400)[-1]
    with pytest.raises(errors.ModelTimeoutError, match="getting its credential"):
        await ask(LLM(VERTEX, idle_timeout=0.05), settings={"max_retries": 0})
    assert await asyncio.to_thread(arrived.wait, 30)
    cloud.before_login = lambda: None
    monkeypatch.setattr("turnbuckle.llm._clouds.login._STUCK_SECONDS", 0)
    assert (await ask(VERTEX)).text
    proceed.set()


@each_cloud
async def test_a_refused_login_names_the_library_and_works_once_it_is_mended(cloud, model):
    llm = LLM(model)
    cloud.before_login = lambda: 400
    with pytest.raises(
        errors.ModelAuthenticationError, match="was not asked, because (botocore|google-auth|azure-)"
    ):
        await ask(llm)
    assert not cloud.received
    cloud.before_login = lambda: None
    assert (await ask(llm)).text


@each_cloud
async def test_a_pickle_holds_no_credential(cloud, model):
    llm = LLM(model)
    await ask(llm)
    assert b"canary" not in pickle.dumps(llm)
    assert (await ask(pickle.loads(pickle.dumps(llm)))).text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_logs_in_for_itself(cloud):
    asyncio.run(ask(VERTEX))
    if not (child := os.fork()):
        try:
            asyncio.run(ask(VERTEX))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert cloud.tokens_used == ["canary-token-1", "canary-token-2"]


@each_cloud
@pytest.mark.parametrize(
    "options", [{"api_key": lambda: "mine"}, {"headers": {"Authorization": "Bearer mine"}}]
)
async def test_a_token_of_the_callers_own_needs_no_login(cloud, model, options):
    await ask(LLM(model, **options))
    assert (cloud.tokens_used, cloud.logins) == (["mine"], [])


@each_cloud
async def test_an_empty_key_sends_no_credential(cloud, model):
    await ask(LLM(model, api_key=""))
    assert (cloud.received[0].caller, cloud.logins) == ("", [])


async def test_a_server_that_is_not_azures_gets_no_entra_token_and_no_other_format(api, cloud):
    await ask(LLM("azure:claude-haiku-4-5", api_base=api.url))
    assert "authorization" not in api.requests[0].headers
    assert (api.requests[0].path, cloud.logins) == ("/openai/v1/chat/completions", [])


@pytest.mark.parametrize(
    ("model", "module", "extra"),
    [
        (BEDROCK, "botocore.session", "bedrock"),
        (VERTEX, "google.auth", "vertex"),
        (AZURE, "azure.identity", "azure"),
    ],
)
async def test_a_missing_extra_is_named(cloud, monkeypatch, model, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.MissingExtraError, match=rf"pip install '/path/to/turnbuckle\[{extra}]'"):
        await ask(model)


async def test_no_credentials_say_how_to_log_in_and_a_fallback_moves_on(cloud, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_WEB_IDENTITY_TOKEN_FILE")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    with pytest.raises(errors.UserError, match="aws sso login.*AWS_BEARER_TOKEN_BEDROCK"):
        await ask(BEDROCK)
    with pytest.raises(errors.UserError, match="application-default login.*missing.json"):
        await ask(VERTEX)
    with pytest.warns(errors.TurnbuckleWarning):
        assert (await ask(FallbackModel(BEDROCK, VERTEX, AZURE))).provider_name == "azure"
