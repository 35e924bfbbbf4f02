"""Nothing that a tool, a server or a model returns makes every later request of a session fail."""

import json
import random
from contextlib import suppress
from itertools import count

import pytest

from tests.llm.judges import judge
from tests.llm.support import ANTHROPIC, CHAT, RESPONSES, STOCK, VLLM, ask, results, said, user, whole
from tests.llm.test_any_bytes import EVENTS, body
from turnbuckle import Agent
from turnbuckle.exceptions import (
    ContentFilterError,
    ModelHTTPError,
    TurnbuckleError,
    TurnbuckleWarning,
    UserError,
)
from turnbuckle.llm import LLM
from turnbuckle.messages import BinaryContent, ImageUrl, ModelMessagesTypeAdapter, TextPart, ToolReturn
from turnbuckle.store import MemoryStore
from turnbuckle.testing import Call, Error, Raw, Reply

GEMINI = "google:gemini-3.7-flash"
CLAUDE = "anthropic:claude-sonnet-5-5"
FORMATS = [CHAT, RESPONSES, ANTHROPIC, GEMINI]
PNG = BinaryContent(b"\x89PNG\r\n\x1a\n" + bytes(24), "image/png")
OTHER = BinaryContent(PNG.data + b"other", "image/png")
BMP = BinaryContent(b"BM" + bytes(30), "image/bmp")
WAV = BinaryContent(b"RIFF\0\0\0\0WAVEfmt " + bytes(20), "audio/wav")
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}


def returning(model, *values):
    left = list(values)

    def look(note: str = ""):
        return left.pop(0)

    return Agent(model, tools=[look], store=MemoryStore())


def holds(request, text):
    return text in json.dumps(request.body)


def refuse(api, text, error, *answers):
    left = list(answers)
    api.respond(lambda request: error if holds(request, text) else left.pop(0) if left else "ok")


def reloaded(messages):
    """As another process would have them."""
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


@pytest.mark.parametrize(
    ("model", "file"),
    [
        *[(model, BMP) for model in (CHAT, RESPONSES, ANTHROPIC)],
        *[(model, BinaryContent(b"", "image/png")) for model in FORMATS],
        (RESPONSES, WAV),
        (GEMINI, BinaryContent(b"PK\3\4", "application/zip")),
        (ANTHROPIC, BinaryContent(PNG.data + bytes(9_000_000), "image/png")),
    ],
)
async def test_a_file_that_the_model_is_known_to_refuse_becomes_a_note(api, model, file):
    api.add(Call("look"), "ok")
    with pytest.warns(TurnbuckleWarning, match="left out"):
        assert (await returning(model, file).run("Look.")).output == "ok"
    assert holds(api.requests[1], "A file that you cannot read")
    with pytest.raises(UserError, match="cannot be sent"):
        await ask(model, user("Look.", file))


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("label", ["image/jpeg", "application/octet-stream", "IMAGE/PNG; q=1"])
async def test_a_files_bytes_decide_its_type(api, model, label):
    await ask(model, user("Look.", BinaryContent(PNG.data, label)))
    assert holds(api.requests[0], "image/png")
    assert not holds(api.requests[0], label)


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("error", [Error(400, "Invalid argument."), Error(413, body="<h1>Too Large</h1>")])
async def test_a_tools_file_that_is_refused_becomes_a_note_for_good(api, model, error):
    refuse(api, OTHER.base64, error, Call("look"), Call("look"))
    agent = returning(model, PNG, OTHER)
    with pytest.warns(TurnbuckleWarning, match="a note in their place"):
        result = await agent.run("Look.")
    await agent.run("Again.", message_history=reloaded(result.all_messages()))
    assert [holds(request, OTHER.base64) for request in api.requests] == [False, False, True, False, False]
    assert holds(api.requests[-1], PNG.base64)
    assert result.all_messages()[-2].parts[0].files == (OTHER,)


async def test_only_the_file_that_a_refusal_names_is_left_out(api):
    error = Error(
        400, "messages.2.content.0.tool_result.content.2.image.source.base64: Could not process image"
    )
    refuse(api, OTHER.base64, error, Call("look"))
    with pytest.warns(TurnbuckleWarning):
        await returning(ANTHROPIC, ToolReturn("two", [PNG, OTHER])).run("Look.")
    assert holds(api.requests[-1], PNG.base64)


async def test_an_old_address_that_has_gone_is_left_out(api):
    refuse(api, "gone.png", Error(400, "Error while downloading the image."))
    with pytest.warns(TurnbuckleWarning):
        await ask(
            CHAT, user("Look.", ImageUrl("https://files.invalid/gone.png")), said(TextPart("Yes")), "And?"
        )
    assert holds(api.requests[-1], "Look.")


async def test_a_passing_fault_costs_no_file(api):
    api.add(Call("look"), Error(500, "The image service is busy."), "ok")
    await returning(CHAT, PNG).run("Look.")
    assert holds(api.requests[-1], PNG.base64)


async def test_a_user_hears_that_their_own_file_was_refused_and_can_go_on(api):
    refuse(api, PNG.base64, Error(400, "Could not process image"))
    agent = returning(ANTHROPIC)
    with pytest.raises(ModelHTTPError, match="Could not process"):
        await agent.run(["Look.", PNG], session_id="s")
    assert (await agent.run(["This one, then.", OTHER], session_id="s")).output == "ok"
    assert (len(api.requests), holds(api.requests[-1], OTHER.base64)) == (2, True)


POISON = "poison " * 200
REFUSALS = [
    Error(400, "prompt is too long"),
    Error(413, body="<h1>Too Large</h1>"),
    Error(400, "Invalid prompt: it was flagged as violating our usage policy."),
]


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("error", [*REFUSALS, Error(400, "Request contains an invalid argument.")])
@pytest.mark.parametrize(
    ("call", "result"),
    [(Call("look"), POISON), (Call("look", {"note": POISON}), "7")],
    ids=["result", "arguments"],
)
async def test_what_ended_a_turn_is_left_out_of_the_next(api, model, error, call, result):
    refuse(api, POISON, error, call)
    agent = returning(model, result)
    with pytest.raises(ModelHTTPError):
        await agent.run("Look.", session_id="s")
    with pytest.warns(TurnbuckleWarning, match="refused the last turn's"):
        second = await agent.run("Go on.", session_id="s")
    sent = len(api.requests)
    await agent.run("And on.", message_history=reloaded(second.all_messages()))
    last = api.requests[-1]
    assert (len(api.requests), [call.name for call in last.tool_calls]) == (sent + 1, ["look"])
    assert last.tool_results[0] == "7" or last.tool_results[0].startswith("Outcome: success.")
    assert holds(last, "Look.")


@pytest.mark.parametrize("error", REFUSALS)
async def test_an_answer_that_its_own_provider_will_not_take_back(api, error):
    refuse(api, POISON, error, POISON)
    agent = returning(CHAT)
    await agent.run("Speak.", session_id="s")
    with pytest.raises(ModelHTTPError):
        await agent.run("Go on.", session_id="s")
    with pytest.warns(TurnbuckleWarning, match="refused the last turn's"):
        assert (await agent.run("Go on.", session_id="s")).output == "ok"


@pytest.mark.parametrize("error", REFUSALS)
async def test_a_refused_prompt_is_left_out_once_another_follows(api, error):
    refuse(api, POISON, error)
    agent = returning(CHAT)
    for _ in range(2):
        with pytest.raises(ModelHTTPError):
            await agent.run(POISON, session_id="s")
    with pytest.warns(TurnbuckleWarning, match="last turn's prompt"):
        assert (await agent.run("Never mind.", session_id="s")).output == "ok"


WITHHELD = Reply(finish="content_filter")


@pytest.mark.parametrize(
    ("model", "withheld", "failed_turns"),
    [
        (ANTHROPIC, WITHHELD, 1),
        (GEMINI, whole({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}), 1),
        *[(model, WITHHELD, 2) for model in (CHAT, RESPONSES, GEMINI)],
    ],
)
@pytest.mark.parametrize("cause", ["prompt", "result", "arguments"])
async def test_what_a_filter_keeps_catching_is_left_out(api, recwarn, model, withheld, failed_turns, cause):
    prompt, result, note = (
        POISON if cause == each else "Look." for each in ("prompt", "result", "arguments")
    )
    refuse(api, POISON, withheld, *[Call("look", {"note": note})] * (cause != "prompt"))
    agent = returning(model, result)
    for _ in range(failed_turns + (cause == "arguments")):
        with pytest.raises(ContentFilterError):
            await agent.run(prompt, session_id="s")
        prompt = "Go on."
    assert (await agent.run("Go on.", session_id="s")).output == "ok"
    last = api.requests[-1]
    assert (holds(last, "Go on."), len(last.tool_calls)) == (True, cause != "prompt")
    assert all(text.startswith("Outcome: success.") for text in last.tool_results)
    assert "withheld its last answer" in str(recwarn.pop(TurnbuckleWarning).message)


async def test_one_filtered_answer_costs_nothing_of_the_history(api):
    api.add(Call("look"), WITHHELD, "ok")
    agent = returning(CHAT, "7")
    with pytest.raises(ContentFilterError):
        await agent.run("Look.", session_id="s")
    await agent.run("In your own words.", session_id="s")
    assert (holds(api.requests[-1], "Look."), api.requests[-1].tool_results) == (True, ["7"])


@pytest.mark.parametrize("message", ["Your credit balance is too low.", "tools.0: the schema is invalid"])
async def test_a_refusal_with_another_cause_leaves_the_history_alone(api, message):
    api.add(Call("look"), Error(400, message), Error(400, message))
    agent = returning(ANTHROPIC, "7")
    for prompt in ("Look.", "Go on."):
        with pytest.raises(ModelHTTPError, match=message):
            await agent.run(prompt, session_id="s")
    assert len(api.requests) == 3


@pytest.mark.parametrize("stop", ["end_turn", "max_tokens", "pause_turn"])
async def test_a_search_that_never_ran_is_left_out_when_a_prompt_follows(api, stop):
    api.add(whole({"content": [{"type": "text", "text": "Searching"}, SEARCH], "stop_reason": stop}), "ok")
    await ask(ANTHROPIC, "Hi", await ask(ANTHROPIC), "Stop that.")
    assert (api.requests[1].assistant_texts, holds(api.requests[1], "s1")) == (["Searching"], False)


async def test_a_search_waits_for_the_results_of_calls_beside_it(api):
    call = {"type": "tool_use", "id": "a", "name": "stock", "input": {}}
    api.add(whole({"content": [SEARCH, call], "stop_reason": "tool_use"}))
    api.add(
        whole({"content": [FOUND, {"type": "text", "text": "Seven"}], "stop_reason": "end_turn"}), "ok", "ok"
    )
    history = ["Hi", first := await ask(ANTHROPIC), results(first)]
    second = await ask(ANTHROPIC, *history)
    await ask(ANTHROPIC, *history, second, "More")
    await ask(ANTHROPIC, "A summary.", second, "More")
    assert [json.dumps(request.body).count('"s1"') for request in api.requests] == [0, 1, 2, 0]


async def test_gemini_gets_files_and_prompts_apart_from_results(api):
    api.add(Call("look"), "ok")
    await returning(GEMINI, PNG).run("Look.")
    kinds = [[next(iter(part)) for part in each["parts"]] for each in api.requests[1].body["contents"][2:]]
    assert kinds == [["functionResponse"], ["text", "inlineData"]]


class Binding:
    """Signs each thought for the instructions and tools of its request, as Claude does from 5.5."""

    def __init__(self, advice=""):
        self.advice, self.signed, self.numbers = advice, {}, count()

    def __call__(self, request):
        prefix = (request.instructions, request.tool_names)
        drops = "block_binding" in request.body.get("thinking", ()) and "anthropic-beta" in request.headers
        for index, message in enumerate(request.body["messages"]):
            if self.signed.get(message["content"][0].get("signature"), prefix) != prefix and not drops:
                return Error(
                    400, f"messages.{index}.content.0: Invalid `signature` in `thinking` block. {self.advice}"
                )
        self.signed[signature := f"S{next(self.numbers)}"] = prefix
        return Reply("ok", reasoning="hm", signature=signature)


def signatures(request):
    return [found for each in request.body["messages"] if (found := each["content"][0].get("signature"))]


async def test_a_change_of_tools_costs_the_stale_thinking_once(api):
    api.respond(Binding())
    history = [user("One"), await ask(CLAUDE), user("Two")]
    with pytest.warns(TurnbuckleWarning, match="earlier reasoning"):
        history += [await ask(CLAUDE, *history, function_tools=[STOCK]), user("Three")]
    await ask(CLAUDE, *reloaded(history), function_tools=[STOCK])
    assert [signatures(request) for request in api.requests] == [[], ["S0"], [], ["S1"]]


async def test_thinking_before_the_stale_block_is_kept(api):
    api.respond(binding := Binding())
    history = ["One", await ask(CLAUDE), "Two"]
    history += [await ask(CLAUDE, *history), "Three"]
    binding.signed["S1"] = "another conversation"
    with pytest.warns(TurnbuckleWarning):
        await ask(CLAUDE, *history)
    assert signatures(api.requests[-1]) == ["S0"]


@pytest.mark.slow
async def test_instructions_that_always_change_are_refused_only_once(api, recwarn):
    api.respond(Binding("Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior`."))
    history = ["Hi"]
    for minute in range(4):
        history += [await ask(CLAUDE, *history, instructions=f"It is 9:0{minute}."), "And now?"]
    assert (len(api.requests), [warning.category for warning in recwarn]) == (5, [TurnbuckleWarning])
    judge(api.requests[-1])


async def test_a_gateway_that_lacks_that_option_is_not_sent_it_again(api):
    refuse(
        api, "block_binding", Error(400, "thinking.adaptive.block_binding: Extra inputs are not permitted")
    )
    with pytest.warns(TurnbuckleWarning):
        await ask(LLM(CLAUDE, profile={"drop_stale_thinking": True}))
    assert "anthropic-beta" not in api.requests[-1].headers


ODD_RESULTS = ["", " \n", None, "\ud83d", "\0", float("nan"), {"$ref": "#/a"}, [], ToolReturn("", [" ", PNG])]
ODD_CALLS = [
    *[Call("look", args) for args in ("[1]", "null", '"a"', '{"note":', '{"note":NaN}')],
    *[Call(name) for name in ("no such tool", "ü", "a" * 300)],
    *[Call("look", id=id) for id in ("", "a b/ü", "a" * 300)],
]


@pytest.mark.parametrize("model", FORMATS)
async def test_odd_calls_and_results_make_valid_requests(api, model):
    api.add(Reply(" ", calls=[*[Call("look")] * len(ODD_RESULTS), *ODD_CALLS]), "ok")
    assert (await returning(model, *ODD_RESULTS, *"7" * len(ODD_CALLS)).run("Look.")).output == "ok"
    assert len(api.requests[1].tool_results) == len(ODD_RESULTS) + len(ODD_CALLS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::turnbuckle.exceptions.TurnbuckleWarning")
@pytest.mark.parametrize("model", EVENTS)
async def test_after_any_reply_the_next_turn_works_on_every_provider(api, model):
    rng = random.Random(model)
    api.respond(lambda request: "ok")
    agent = Agent(model, store=MemoryStore(), model_settings={"max_retries": 0})
    for session in map(str, range(120)):
        agent.model = model
        api.add(Raw(body(model, rng)))
        with suppress(TurnbuckleError):
            await agent.run("Hi", session_id=session)
        for agent.model in (model, rng.choice([VLLM, *FORMATS])):
            assert (await agent.run("More", session_id=session)).output == "ok"
