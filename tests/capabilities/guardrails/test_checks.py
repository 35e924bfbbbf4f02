"""Checks on prompts, calls and output, through every way of running an agent."""

import asyncio
from dataclasses import dataclass

import pytest

from tests.capabilities.guardrails.support import Outside
from turnbuckle import Agent, BinaryContent, ModelRetry, ToolApproved, UserError, tool
from turnbuckle.capabilities import Guardrails
from turnbuckle.exceptions import GuardrailBlocked, TurnbuckleWarning
from turnbuckle.messages import ModelRequest, ToolCallPart
from turnbuckle.store import open_store
from turnbuckle.testing import Call, Reply

MODEL = "openai-chat:gpt-4o"


async def by_run(agent, prompt, heard):
    return (await agent.run(prompt)).output


async def by_run_sync(agent, prompt, heard):
    return (await asyncio.to_thread(agent.run_sync, prompt)).output


async def by_stream(agent, prompt, heard):
    async with agent.run_stream(prompt) as stream:
        async for delta in stream.stream_text(delta=True):
            heard.append(delta)
        return await stream.get_output()


async def by_events(agent, prompt, heard):
    async for event in agent.run_stream_events(prompt):
        heard.append(repr(event))
    return event.result.output


@pytest.mark.parametrize("drive", [by_run, by_run_sync, by_stream, by_events])
async def test_every_entry_point_masks_and_blocks_alike(api, drive):
    guard = Guardrails(mask_patterns="BLUE-42", block_output="RED-7")
    agent, heard = Agent(MODEL, tools=[ping_tool()], capabilities=[guard]), []
    api.add(Reply(["Aside: RE", "D-7"], calls=[Call("ping", {})]), Reply(["It is RE", "D-7"]), "Fine.")
    with pytest.raises(GuardrailBlocked) as blocked:
        await drive(agent, "Is it BLUE-42?", heard)
    assert blocked.value.stage == "output"
    assert api.requests[0].user_texts == ["Is it [redacted]?"]
    assert not any(text in "".join(heard) + str(blocked.value) for text in ("D-7", "It is"))
    assert await drive(agent, "And now?", heard) == "Fine."


def ping_tool(ran=None, **options):
    @tool(**options)
    def ping(to: str = "home") -> str:
        if ran is not None:
            ran.append(to)
        return "pong"

    return ping


async def test_nothing_is_sent_run_or_stored_before_a_slow_input_check_ends(api):
    ran, store = [], open_store("memory")

    async def slow(ctx, text):
        for _ in range(200):
            await asyncio.sleep(0)
        return f"{ctx.deps} may not scrap."

    api.add(Call("ping", {}))
    agent = Agent(MODEL, tools=[ping_tool(ran)], capabilities=[Guardrails(check_input=slow)], store=store)
    with pytest.raises(GuardrailBlocked, match="Guests may not scrap"):
        await agent.run("Scrap it", session_id="s", deps="Guests")
    assert (ran, api.requests, await store.entries("s")) == ([], [], [])


@pytest.mark.parametrize(
    "given",
    [
        {"user_prompt": ["Read this", BinaryContent("now SCRAP it".encode("utf-16"), "text/plain")]},
        {"message_history": [ModelRequest.user_text_prompt("scrap it")]},
    ],
)
async def test_a_prompt_is_checked_in_a_text_file_and_at_the_end_of_a_history(given):
    with pytest.raises(GuardrailBlocked, match="input"):
        await Agent("test", capabilities=[Guardrails(block_input="(?i)scrap")]).run(**given)


@pytest.mark.parametrize(
    ("check", "error"),
    [
        (lambda text: False, GuardrailBlocked),
        (lambda text: 0, UserError),
        (lambda text: 1 / 0, ZeroDivisionError),
    ],
)
async def test_only_a_clear_pass_lets_a_prompt_through(api, check, error):
    with pytest.raises(error):
        await Agent(MODEL, capabilities=[Guardrails(check_input=[lambda text: True, check])]).run("Hi")
    assert api.requests == []


async def test_a_resume_does_not_check_the_prompt_again():
    seen = []
    agent = Agent(
        "test", tools=[ping_tool(requires_approval=True)], capabilities=[Guardrails(check_input=seen.append)]
    )
    asked = await agent.run("Hi")
    assert (await agent.resume(asked.session_id, {asked.pending[0].id: ToolApproved()})).status == "completed"
    assert seen == ["Hi"]


@pytest.mark.parametrize(
    "options",
    [
        {"block_tools": "ping"},
        {"block_tool_args": r"^prod\n"},
        {"check_tool": lambda call: "Not there." if "prod" in call.args["to"] else None},
    ],
)
async def test_a_blocked_call_neither_runs_nor_asks_and_the_model_is_told(api, options):
    ran = []
    api.add(Call("ping", {"to": "prod\n1"}), "Sorry.")
    agent = Agent(MODEL, tools=[ping_tool(ran, requires_approval=True)], capabilities=[Guardrails(**options)])
    assert ((await agent.run("Go")).output, ran) == ("Sorry.", [])
    assert "The call was blocked." in api.requests[1].tool_results[0]


async def test_a_misspelt_tool_name_is_reported():
    with pytest.warns(TurnbuckleWarning, match="pnig"):
        await Agent("test", tools=[ping_tool()], capabilities=[Guardrails(block_tools="pnig")]).run("Go")


async def test_an_output_check_gets_the_typed_value_and_may_ask_again(api):
    @dataclass
    class Quote:
        price: int

    def fair(quote):
        if quote.price > 10:
            raise ModelRetry("Too dear.")

    api.add(Call("final_result", {"price": 99}), Call("final_result", {"price": 9}))
    agent = Agent(MODEL, output_type=Quote, capabilities=[Guardrails(check_output=fair)])
    assert (await agent.run("Quote")).output == Quote(9)


async def test_all_of_it_works_on_a_runtime_without_native_hooks():
    ran, heard = [], []
    runtime = Outside(
        ToolCallPart("ping", {"to": "prod"}), ["Write to kim@exa", "mple.org now"], ["RE", "D-7"]
    )
    guard = Guardrails(
        mask="pii",
        block_input="scrap",
        block_output="RED-7",
        block_tool_args="prod",
        max_turn_cost=1,
        prices={"far": [1, 1]},
    )
    agent = Agent(runtime=runtime, tools=[ping_tool(ran)], capabilities=[guard])
    assert await by_stream(agent, "I am lee@example.org", heard) == "".join(heard) == "Write to [email] now"
    assert "lee@" not in str(runtime.contexts[0].to_dict()) + repr(runtime.contexts[0].transcript)
    for prompt in ("scrap it", "Say it"):
        with pytest.raises(GuardrailBlocked):
            await agent.run(prompt)
    assert (ran, len(runtime.contexts)) == ([], 2)


async def test_it_loads_from_a_spec_and_a_deferred_one_guards_once_loaded(api):
    guard = {
        "block_tools": ["ping"],
        "mask": ["pii", "secrets"],
        "max_turn_cost": 1,
        "prices": {"gpt": [1, 2.5]},
    }
    spec = {
        "model": MODEL,
        "capabilities": [{"Guardrails": {**guard, "id": "strict", "defer_loading": True}}],
    }
    ran = []
    api.add(
        Call("ping", {"to": "a"}),
        Call("load_capability", {"id": "strict"}),
        Call("ping", {"to": "b"}),
        "Done.",
    )
    await Agent.from_spec(spec, tools=[ping_tool(ran)]).run("Go")
    assert ran == ["a"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"mask": "emails"}, "Did you mean 'email'"),
        ({"mask_in": "prompt"}, "Did you mean 'prompts'"),
        ({"block_input": "("}, "not a regular expression"),
        ({"mask_patterns": "a*"}, "empty text"),
        ({"check_input": lambda: None}, "must take"),
        ({"max_turn_cost": -1}, "from 0 up"),
        ({"max_session_cost": float("nan")}, "from 0 up"),
        ({"max_turn_cost": 1, "prices": {"m": 3}}, "input, output"),
    ],
)
def test_bad_options_are_refused(options, says):
    with pytest.raises(UserError, match=says):
        Guardrails(**options)
