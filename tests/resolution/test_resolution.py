"""Resolution on the path of real turns, and its cache."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from turnbuckle import Agent
from turnbuckle.capabilities import NativeTool
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import CapabilityValidationError, UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.models.function import FunctionModel
from turnbuckle.native_tools import WebSearchTool
from turnbuckle.runtime import (
    RuntimeProtocol,
    SessionContext,
    clear_runtime_cache,
    get_runtime_cache,
    resolve,
    resolve_runtime,
    set_global_resolver,
)
from turnbuckle.runtime.resolve import AgentRuntimeProtocol, LLMRuntimeWrapper, RuntimeResolver
from turnbuckle.testing import Call, ScriptedAPI


@pytest.fixture(autouse=True)
def _default_resolver():
    set_global_resolver(None)
    yield
    set_global_resolver(None)


@pytest.fixture
def api(monkeypatch):
    with ScriptedAPI(lambda request: f"from {request.model}") as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        yield api


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the cache's time. Each release of `ticks` ends one of the sweeper's sleeps."""
    fake = SimpleNamespace(now=1000.0, slept=[], ticks=threading.Semaphore(0), time=time.time)
    fake.monotonic = lambda: fake.now
    fake.sleep = lambda seconds: (fake.slept.append(seconds), fake.ticks.acquire())
    monkeypatch.setattr(resolve, "time", fake)
    monkeypatch.setattr(resolve, "_cache", resolve._Cache())
    return fake


class Mine(RuntimeResolver):
    def __init__(self, make=None):
        self.asked = []
        self.make = make or (lambda ref, id: LLMRuntimeWrapper(FunctionModel(lambda *_: "mine"), ref, id))
        set_global_resolver(self)

    def supports_model(self, model_ref):
        return model_ref.startswith("my-")

    def resolve(self, agent_id, model_ref, session_ctx, **kwargs):
        self.asked.append((agent_id, model_ref, session_ctx, kwargs))
        return self.make(model_ref, agent_id)


class Echo:
    model_ref, provider = "my-echo", "mine"

    def execute(self, prompt, **kwargs):
        return prompt

    async def aexecute(self, prompt, **kwargs):
        return f"{kwargs['system_prompt']} {prompt}"


def ping() -> str:
    return "pong"


def test_llm_and_model_are_one_value_read_at_each_turn(api):
    agent = Agent(llm="gpt-4o-mini")
    assert agent.start("one") == "from gpt-4o-mini"
    agent.llm = "claude-3-sonnet"
    assert (agent.model, agent.start("two")) == ("claude-3-sonnet", "from claude-3-sonnet")
    assert (api.requests[1].format, api.requests[1].user_texts) == ("anthropic", ["one", "two"])


def test_a_handoff_runs_on_the_targets_live_model(api):
    analyst = Agent(name="Analyst", instructions="Analyse data", llm="gpt-4o-mini")
    coordinator = Agent(name="Coordinator", instructions="Coordinate", handoffs=[analyst])
    for model in ("gpt-4o-mini", "claude-3-sonnet"):
        analyst.llm = model
        api.add(Call("transfer_to_analyst", {}))
        coordinator.start("Summarise sales")
        assert (api.requests[-2].model, api.requests[-2].instructions) == (model, "Analyse data")
        assert api.requests[-1].tool_results[-1] == f"from {model}"


async def test_assigning_during_a_turn_applies_from_the_next(api):
    def switch() -> None:
        agent.llm = "gpt-4o"

    agent = Agent("gpt-4o-mini", tools=[switch])
    api.add(Call("switch", {}))
    assert [await agent.achat("one"), await agent.achat("two")] == ["from gpt-4o-mini", "from gpt-4o"]


def test_assigning_checks_features_again():
    rule = RuntimeConfig(models={"gpt-4o": "plugin-harness"})
    agent = Agent("gpt-4o-mini", runtime=rule, capabilities=[NativeTool(WebSearchTool())])
    with pytest.raises(CapabilityValidationError, match="native_hooks"):
        agent.llm = "gpt-4o"
    assert agent.llm == "gpt-4o-mini"


def test_a_resolver_routes_its_models_with_tools_and_leaves_the_rest(api):
    with ScriptedAPI([Call("ping", {}), "routed"]) as own:
        Mine(lambda ref, id: LLMRuntimeWrapper(LLM(model="gpt-4o-mini", api_base=f"{own.url}/v1"), ref, id))
        assert Agent(llm="my-model-fast", tools=[ping]).start("hi") == "routed"
    assert own.requests[1].tool_results == ["pong"]
    assert Agent(llm="gpt-4o").start("hi") == "from gpt-4o"


def test_a_resolver_is_told_about_the_session_and_the_handoff(api):
    mine = Mine()
    api.add(Call("transfer_to_clerk", {}))
    Agent("gpt-4o", name="boss", handoffs=[Agent("my-a", name="clerk")]).start("hi")
    Agent("my-b", name="solo").run_sync("hi", session_id="s")
    (child, _, inner, _), (solo, _, outer, _) = mine.asked
    assert (child, inner.parent_agent_id, inner.handoff_depth) == ("clerk", "boss", 1)
    assert (solo, outer.session_id, outer.parent_agent_id, outer.handoff_depth) == ("solo", "s", None, 0)


def test_a_runtime_that_takes_only_text_serves_only_agents_without_tools():
    Mine(lambda *_: Echo())
    assert isinstance(Echo(), RuntimeProtocol)
    assert not isinstance(Echo(), AgentRuntimeProtocol)
    assert Agent("my-echo", instructions="Be brief.").start("hi") == "Be brief. hi"
    with pytest.raises(CapabilityValidationError, match="ping"):
        Agent("my-echo", tools=[ping]).start("hi")


def test_a_resolver_that_returns_something_else_is_told_so():
    Mine(lambda *_: LLM("gpt-4o"))
    with pytest.raises(UserError, match="Return an LLMRuntimeWrapper"):
        Agent("my-a").start("hi")


async def test_the_default_runtime_answers_by_itself(api):
    runtime = resolve_runtime("a", "claude-3-sonnet", SessionContext("s"))
    assert isinstance(runtime, AgentRuntimeProtocol)
    assert (runtime.model_ref, runtime.provider) == ("claude-3-sonnet", "anthropic")
    assert (runtime.supports_streaming, runtime.supports_tools) == (True, True)
    assert runtime.execute("hi") == await runtime.aexecute("hi", max_tokens=9) == "from claude-3-sonnet"
    assert api.requests[1].body["max_tokens"] == 9


def test_session_context_fills_in_its_timestamp():
    before = time.time()
    assert before <= SessionContext("s", timestamp=-1).timestamp <= SessionContext("s").timestamp
    assert SessionContext("s", 5.0).timestamp == 5.0


def test_turns_of_a_session_share_a_runtime_and_sessions_never_do():
    mine, agent = Mine(), Agent("my-a", name="bot")
    for session in "aab":
        agent.run_sync("hi", session_id=session)
    cache = get_runtime_cache()
    assert {session: list(entries) for session, entries in cache.items()} == {
        "a": ["a:bot:my-a"],
        "b": ["b:bot:my-a"],
    }
    assert len(mine.asked) == 2
    assert cache["a"]["a:bot:my-a"] is not cache["b"]["b:bot:my-a"]
    cache.clear()
    clear_runtime_cache("a")
    assert list(get_runtime_cache()) == ["b"]


def test_ids_with_colons_do_not_collide():
    Mine()
    keys = [("a:b", "c", "my-x"), ("a", "b:c", "my-x"), ("a", "b%3Ac", "my-x"), ("a", "b", "my-x")]
    made = [resolve_runtime(agent, ref, SessionContext(session)) for session, agent, ref in keys]
    assert len(set(made)) == sum(map(len, get_runtime_cache().values())) == 4


async def test_a_rotated_key_is_picked_up_after_a_clear_and_a_turn_under_way_finishes(api, monkeypatch):
    def rotate() -> None:
        clear_runtime_cache()

    monkeypatch.setenv("OPENAI_API_KEY", "old")
    agent = Agent("gpt-4o", tools=[rotate])
    await agent.achat("one")
    monkeypatch.setenv("OPENAI_API_KEY", "new")
    api.add(Call("rotate", {}))
    await agent.achat("two")
    await agent.achat("three")
    assert [r.headers["authorization"] for r in api.requests] == [*["Bearer old"] * 3, "Bearer new"]


def test_what_was_being_resolved_during_a_clear_is_not_kept():
    Mine(lambda *_: clear_runtime_cache() or Echo())
    resolve_runtime("a", "my-a", SessionContext("s"))
    assert get_runtime_cache() == {}


def test_a_new_resolver_applies_to_sessions_that_exist(api):
    agent = Agent("my-a")
    Mine()
    agent.start("one")
    Mine(lambda *_: Echo())
    assert agent.start("two") != "mine"


def test_a_runtime_lives_for_five_minutes(clock):
    mine, agent = Mine(), Agent("my-a")
    for clock.now, resolved in ((1000, 1), (1299, 1), (1300, 2), (1599, 2)):
        agent.start("hi")
        assert len(mine.asked) == resolved


def test_a_daemon_sweeps_every_ten_minutes_and_ends_with_the_last_entry(clock):
    Mine()
    before = set(threading.enumerate())
    resolve_runtime("a", "my-a", SessionContext("s"))
    (sweeper,) = set(threading.enumerate()) - before
    clock.now += 600
    clock.ticks.release()
    sweeper.join()
    assert (sweeper.daemon, clock.slept, resolve._cache.entries) == (True, [600], {})


def test_the_cache_is_bounded():
    Mine(lambda *_: Echo())
    for number in range(resolve._cache_size + 50):
        resolve_runtime("a", "my-a", SessionContext(str(number)))
    cache = get_runtime_cache()
    assert (len(cache), "49" in cache, "50" in cache) == (resolve._cache_size, False, True)


@pytest.mark.parametrize("durable", [False, True])
async def test_runs_without_a_session_leave_it_empty(durable, tmp_path):
    Mine()
    agent = Agent("my-a", store=f"sqlite:///{tmp_path}/a.db" if durable else None)
    await asyncio.gather(*(agent.run("hi") for _ in range(20)))
    await agent.store.close()
    assert get_runtime_cache() == {}


def test_threads_that_resolve_at_once_all_get_the_same_runtime():
    together = threading.Barrier(8)
    Mine(lambda *_: (together.wait(), Echo())[1])
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda _: resolve_runtime("a", "my-a", SessionContext("s")), range(8)))
    assert len(set(made)) == 1
