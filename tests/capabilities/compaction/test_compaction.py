"""Long sessions against a model that refuses what does not fit, as providers do."""

import asyncio
import subprocess
import sys
import threading
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnbuckle import Agent, BinaryContent, CapabilityValidationError, Policy, UserError, sessions
from turnbuckle._text import to_json
from turnbuckle.capabilities import Capability, CombinedCapability, Compaction, Hooks
from turnbuckle.capabilities._compaction import sizes
from turnbuckle.exceptions import (
    ModelContextWindowExceededError,
    ModelEmptyResponseError,
    ToolFailed,
    TurnbuckleWarning,
)
from turnbuckle.llm import LLM
from turnbuckle.messages import (
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from turnbuckle.models import Model
from turnbuckle.store import open_store
from turnbuckle.testing import Call, Error, Reply
from turnbuckle.usage import RequestUsage, UsageLimits


def text_of(messages):
    return to_json([message.parts for message in messages]).decode()


class Small(Model):
    """Takes its steps in order, then says "done". It counts `density` bytes as a token."""

    provider = model_name = "small"

    def __init__(self, steps=(), *, size=4000, listed=True, density=4, summary="SUMMARY"):
        self.steps, self.size, self.listed, self.density = list(steps), size, listed, density
        self.summary = summary
        self.sent, self.summarised, self.refused, self.lookups = [], [], 0, 0

    @property
    def context_window(self):
        self.lookups += 1
        return self.size if self.listed else None

    async def request(self, messages, settings, parameters, emit=None):
        await asyncio.sleep(0)
        count = len(text_of(messages).encode()) // self.density
        if count > self.size:
            self.refused += 1
            raise ModelContextWindowExceededError(400, "small", "too long")
        if "Summarise" in (parameters.instructions or ""):
            self.summarised.append(text_of(messages))
            parts = [TextPart(self.summary)]
        else:
            self.sent.append(messages)
            parts = self.steps.pop(0) if self.steps else [TextPart("done")]
        return ModelResponse(parts, RequestUsage(input_tokens=count, output_tokens=1))


async def read(size: int) -> str:
    return "START " + "r" * size + " END"


def reads(count, size=1500, say=0, at_once=1):
    said = [TextPart("t" * say)] if say else []
    return [[*said, *(ToolCallPart("read", {"size": size}) for _ in range(at_once))] for _ in range(count)]


def agent_on(model, *capabilities, **options):
    return Agent(model, tools=[read], capabilities=capabilities or [Compaction()], **options)


def rewrites(model):
    """How many requests did not begin with the whole of the one before."""
    return sum(list(after)[: len(before)] != before for before, after in pairwise(model.sent))


async def test_a_short_conversation_is_sent_as_it_is():
    model = Small(reads(2))
    result = await agent_on(model).run("Go")
    assert model.sent[-1] == result.all_messages()[:-1]


async def test_old_results_are_cleared_first_and_the_journal_keeps_them():
    model, store = Small(reads(20)), open_store("memory")
    await agent_on(model, store=store).run("Go", session_id="s")
    assert (model.refused, model.summarised, model.lookups) == (0, [], 1)
    assert "was cleared" in text_of(model.sent[-1][:3])
    assert "START" in text_of(model.sent[-1][-1:])
    assert 1 <= rewrites(model) <= 4
    assert text_of((await sessions.read(store, "s")).messages).count("START") == 20


async def test_a_summary_follows_counts_in_usage_and_keeps_the_task():
    model = Small(reads(30, size=10, say=1000))
    history = [
        ModelRequest([SystemPromptPart("Be brief."), UserPromptPart("Hi")]),
        ModelResponse([TextPart("Hi")]),
    ]
    result = await agent_on(model).run("Count the crates", message_history=history)
    head = text_of(model.sent[-1][:1])
    assert all(text in head for text in ("SUMMARY", "Count the crates", "Be brief."))
    assert model.refused == 0
    assert "SUMMARY" in model.summarised[1]
    assert result.usage.requests == 31 + len(model.summarised)
    assert rewrites(model) == len(model.summarised) <= 4


@pytest.mark.slow
async def test_the_summary_is_not_streamed_and_the_answer_is_not_held(api):
    heard = threading.Event()

    def words():
        yield "All "
        assert heard.wait(30)
        yield "counted."

    api.add("x " * 4000, Reply(words()))
    summariser = Small()
    agent = Agent("openai-chat:gpt-4o", capabilities=[Compaction(2000, model=summariser)])
    await agent.run("Start", session_id="s")
    deltas = []
    async with agent.run_stream("Finish", session_id="s") as stream:
        async for delta in stream.stream_text(delta=True):
            deltas.append(delta)
            heard.set()
    assert deltas == ["All ", "counted."]
    assert summariser.summarised


@pytest.mark.slow
async def test_the_summary_survives_a_restart(tmp_path, api):
    first, store = Small(reads(16, size=10, say=1000)), f"sqlite:///{tmp_path}/agent.db"
    await agent_on(first, store=store).run("Go", session_id="s")
    api.add("Carrying on.")
    program = (
        "from turnbuckle import Agent; from turnbuckle.capabilities import Compaction\n"
        f"agent = Agent('openai-chat:gpt-4o', capabilities=[Compaction(4000)], store={store!r})\n"
        "agent.run_sync('More', session_id='s')"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program], check=True)
    (request,) = api.requests
    assert request.user_texts[0] == "\n\n".join(first.sent[-1][0].parts[0].items)
    assert "SUMMARY" in request.user_texts[0]


async def test_without_a_known_window_each_overflow_is_recovered_from():
    model = Small(reads(30, say=600), listed=False)
    assert (await agent_on(model).run("Go")).output == "done"
    assert 1 <= model.refused == rewrites(model) <= 8


async def test_a_history_many_times_the_window_is_summarised_in_pieces():
    history = []
    for number in range(40):
        history += [ModelRequest.user_text_prompt(f"fact-{number}."), ModelResponse([TextPart("a" * 2000)])]
    model = Small(listed=False)
    assert (await agent_on(model).run("Go", message_history=history)).output == "done"
    seen = "".join(model.summarised) + text_of(model.sent[-1])
    assert all(f"fact-{number}." in seen for number in range(40))


async def test_the_estimate_is_corrected_by_what_the_provider_counts():
    model = Small(reads(30, size=600), density=2)
    await agent_on(model).run("Go")
    assert model.refused == 0


@pytest.mark.parametrize(
    "model", ["openai-chat:gpt-4o", "openai-responses:gpt-4o", "anthropic:claude-x", "google:gemini-x"]
)
async def test_each_wire_format_recovers_from_its_overflow_error(api, model):
    overflow = Error(400, "prompt is too long: it exceeds the maximum context length")
    api.add(Reply("t " * 3000, calls=[Call("read", {"size": 9})]), Call("read", {"size": 9}), overflow)
    api.respond(lambda request: "done" if request.tools else "SUMMARY")
    assert (await agent_on(model, Compaction(100_000)).run("Go")).output == "done"
    last = api.requests[-1]
    assert "SUMMARY" in last.user_texts[0]
    assert len(last.tool_calls) == len(last.tool_results) == 1


@pytest.mark.parametrize("listed", [True, False])
async def test_one_huge_exchange_keeps_both_ends_of_each_result(listed):
    model = Small(reads(1, size=200_000, at_once=3), listed=listed)
    result = await agent_on(model).run("Go")
    last = text_of(model.sent[-1])
    assert [last.count(text) for text in ("START", "END", "left out")] == [3, 3, 3]
    assert model.summarised == []
    assert len(result.all_messages()[2].parts[0].content) > 200_000


async def test_a_huge_argument_and_a_huge_text_file_are_clipped():
    def swap(body: str) -> BinaryContent:
        return BinaryContent(b"f" * 100_000, "text/plain")

    model = Small([[ToolCallPart("swap", {"body": "b" * 100_000})]])
    assert (await Agent(model, tools=[swap], capabilities=[Compaction()]).run("Go")).output == "done"
    assert model.refused == 0


async def test_a_prompt_that_cannot_fit_is_an_error_and_the_session_goes_on():
    model = Small()
    agent = agent_on(model)
    with pytest.raises(ModelContextWindowExceededError):
        await agent.run("p" * 30_000, session_id="s")
    assert model.refused == 1
    assert (await agent.run("Never mind", session_id="s")).output == "done"


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([5, 900, 30_000]), st.sampled_from([0, 3000]), st.integers(0, 3)),
        max_size=12,
    )
)
def test_no_cut_parts_a_call_from_its_result(steps):
    model = Small([reads(1, size, say + 1, at_once)[0] for size, say, at_once in steps])
    agent = agent_on(model)
    while model.steps:
        agent.run_sync("Go on", session_id="s")
    for messages in model.sent:
        ids = [[getattr(part, "tool_call_id", None) for part in message.parts] for message in messages]
        calls = [id for m, row in zip(messages, ids, strict=True) if m.kind == "response" for id in row if id]
        results = [
            id for m, row in zip(messages, ids, strict=True) if m.kind == "request" for id in row if id
        ]
        assert calls == results
        assert messages[0].kind == messages[-1].kind == "request"


async def test_a_loaded_capability_keeps_its_instructions_tools_and_guards():
    def refund() -> str:
        raise AssertionError("The guard is gone.")

    guard = Hooks()

    @guard.on.before_tool_execute(tools=["refund"])
    def refuse(ctx, *, call, tool_def, args):
        raise ToolFailed("Guarded.")

    rules = "Ask for the receipt first. " * 20
    members = [Capability(instructions=rules, tools=[refund]), guard]
    returns = CombinedCapability(members, id="returns", defer_loading=True)
    load = [ToolCallPart("load_capability", {"id": "returns"})]
    model = Small([load, *reads(20, size=600, say=900), [ToolCallPart("refund")], load])
    result = await agent_on(model, returns, Compaction()).run("Go")
    assert "load_capability" not in text_of(model.sent[-3])
    assert all(rules in text_of(messages) for messages in model.sent[1:])
    assert result.all_messages()[-4].parts[0].content == "Guarded."
    assert rules in result.all_messages()[-2].parts[0].content


async def test_concurrent_sessions_do_not_share_summaries():
    compaction = Compaction()
    models = [Small(reads(16, size=10, say=1000), summary=f"SUMMARY-{number}") for number in range(4)]
    await asyncio.gather(*(agent_on(model, compaction).run("Go") for model in models))
    for model in models:
        assert model.summary in text_of(model.sent[-1][:1])


async def test_a_step_measures_only_the_new_messages(monkeypatch):
    measured, measure = [], sizes._part_tokens
    monkeypatch.setattr(sizes, "_part_tokens", lambda part: measured.append(part) or measure(part))
    model = Small([*reads(1, size=80_000), *reads(60, size=1)], size=20_000)
    await agent_on(model).run("Go", usage_limits=UsageLimits(request_limit=None))
    assert rewrites(model) <= 1
    assert len(measured) < 2 * 61 + 30


async def test_an_empty_summary_is_an_error_and_drops_nothing():
    model = Small(reads(16, size=10, say=1000), summary=" ")
    agent = agent_on(model)
    with pytest.raises(ModelEmptyResponseError, match="empty summary"):
        await agent.run("First task", session_id="s")
    model.summary = "SUMMARY"
    await agent.run("Go on", session_id="s")
    assert "First task" in model.summarised[1]


async def test_a_withheld_summary_becomes_a_note(api):
    api.respond(lambda request: Reply("Half a", finish="content_filter"))
    model = Small(reads(16, size=10, say=1000))
    summariser = LLM("vllm:m", api_base=api.url)
    with pytest.warns(TurnbuckleWarning, match="withheld a summary"):
        assert (await agent_on(model, Compaction(model=summariser)).run("Go")).output == "done"
    sent = text_of(model.sent[-1])
    assert ("could not be summarised" in sent, "Half a" in sent) == (True, False)


async def test_the_policy_governs_the_summarising_model(api):
    agent = agent_on(Small(), Compaction(model="anthropic:claude-x"), policy=Policy(deny=["model.chat"]))
    history = [ModelRequest.user_text_prompt("p" * 30_000), ModelResponse([TextPart("Yes")])]
    with pytest.raises(UserError, match="'claude-x' may not be called"):
        await agent.run("Go", message_history=history)
    assert api.requests == []


async def test_it_loads_from_a_spec_and_can_be_deferred():
    compaction = {"context_window": 4000, "keep": 0.1, "id": "short", "defer_loading": True}
    agent = Agent.from_spec({"model": "test", "capabilities": [{"Compaction": compaction}]})
    agent.model = model = Small(
        [[ToolCallPart("load_capability", {"id": "short"})], [TextPart("a" * 30_000)]]
    )
    await agent.achat("Go")
    assert await agent.achat("More") == "done"
    assert (model.refused, model.lookups) == (0, 0)


def test_bad_options_and_runtimes_are_refused():
    for options in ({"context_window": 0}, {"threshold": 80}, {"keep": 0.9}):
        with pytest.raises(UserError, match=next(iter(options))):
            Compaction(**options)
    with pytest.raises(CapabilityValidationError, match="context_compaction"):
        agent_on("test", runtime="plugin-harness")
