"""Masking of prompts, results and output. All the data here is made up."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.handoffs.support import call, caller, scripted
from turnbuckle import Agent, BinaryContent, ModelRetry, ToolReturn, tool
from turnbuckle.capabilities import Guardrails
from turnbuckle.capabilities._guardrails.masks import Mask
from turnbuckle.capabilities._guardrails.stream import TextMasker
from turnbuckle.exceptions import GuardrailBlocked, OutcomeUnknown, ToolFailed
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart, ThinkingPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.output import PromptedOutput
from turnbuckle.testing import Call, Error, Reply

MODEL, ALL = "openai-chat:gpt-4o", ["pii", "secrets"]
MAIL, KEY = "kim.oak@example.org", "sk-" + "canary01" * 3
CASES = {
    f"to {MAIL}.": "to [email].",
    "mailto:jörg+x@bücher.example": "mailto:[email]",
    "card 2031 4000 1234 5678 9017 321": "card 2031 [card] 321",
    "4000123456789017,": "[card],",
    "XK05 1212 0123 4567 8906 is it": "[iban] is it",
    "ssn 219-44-1234": "ssn [ssn]",
    "+44 20 7946 0958 or (202) 555-0147": "[phone] or [phone]",
    "from 192.0.2.44.": "from [ip].",
    f"use {KEY} now": "use [redacted] now",
    'password: "three little words" ok': 'password: "[redacted]" ok',
    "run -u kim:opensesame": "run -u kim:[redacted]",
    "-----BEGIN TEST KEY-----\n" + "AAAA BBBB\n" * 30 + "-----END TEST KEY-----": "[redacted]",
}
HARMLESS = (
    "left-pad@1.3.0 at 1700000000000, 4000123456789018, v1.2.3.4.5 on 2031-04-12 for 0.4000123456789017"
)
FILLER = "and so it goes on " * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "masked"), [*CASES.items(), (HARMLESS, HARMLESS)], ids=range(len(CASES) + 1)
)
def test_each_kind_is_masked_at_every_split_point(text, masked):
    mask, text, masked = Mask(ALL, []), f"{FILLER}{text} {FILLER}", f"{FILLER}{masked} {FILLER}"
    assert mask.text(text) == masked
    for split in range(len(FILLER), len(text)):
        masker = TextMasker(mask)
        assert masker.feed(text[:split]) + masker.feed(text[split:]) + masker.flush() == masked


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from([*CASES, HARMLESS, FILLER, " ", "\n", '"', "{", "Bearer ", "token =", "x" * 150]),
        max_size=30,
    ),
    st.integers(1, 200),
)
def test_any_text_in_any_pieces_is_masked_as_it_is_whole(words, size):
    mask, text = Mask(ALL, []), "".join(words)
    masker = TextMasker(mask)
    pieces = [masker.feed(text[start : start + size]) for start in range(0, len(text), size)]
    assert "".join(pieces) + masker.flush() == mask.text(text)


@pytest.mark.parametrize("unit", ["word ", "x", "1234 ", "a@", 'password="a ', "{ "])
def test_each_character_is_read_a_bounded_number_of_times(unit):
    mask, read = Mask(ALL, []), []
    mask.plain = lambda text, plain=mask.plain: read.append(len(text)) or plain(text)
    masker = TextMasker(mask)
    for _ in range(6000 // len(unit)):
        masker.feed(unit)
    assert sum(read) < 16 * 6000


async def test_a_masked_answer_still_streams(api):
    heard = threading.Event()

    def words():
        yield from (f"Write to {MAIL[:9]}", f"{MAIL[9:]} ", FILLER)
        assert heard.wait(30)
        yield "the end"

    api.add(Reply(words()))
    deltas = []
    async with Agent(MODEL, capabilities=[Guardrails(mask=ALL)]).run_stream("Go") as stream:
        async for delta in stream.stream_text(delta=True):
            deltas.append(delta)
            heard.set()
        assert "".join(deltas) == await stream.get_output() == f"Write to [email] {FILLER}the end"


async def events_of(agent):
    *events, last = [event async for event in agent.run_stream_events("Go")]
    return repr(events), last.result.output


async def test_reasoning_and_text_split_across_parts_are_masked():
    parts = [ThinkingPart(f"It is {MAIL}"), TextPart(f"To {MAIL[:8]}"), TextPart(MAIL[8:])]
    agent = Agent(FunctionModel(lambda *_: ModelResponse(parts)), capabilities=[Guardrails(mask="email")])
    heard, output = await events_of(agent)
    assert output == "To [email]"
    assert "It is [email]" in heard
    assert "kim" not in heard


async def test_a_broken_stream_shows_no_half_of_an_address(api):
    api.add(Reply([f"To {MAIL[:8]}"], then=Error(500, headers={"Retry-After": "0"})), "Nobody.")
    heard, output = await events_of(Agent(MODEL, capabilities=[Guardrails(mask="email")]))
    assert (output, "kim" in heard) == ("Nobody.", False)


@dataclass
class Contact:
    notes: str


@pytest.mark.parametrize("prompted", [False, True])
async def test_typed_output_is_masked_and_keeps_its_type(api, prompted):
    value = {"notes": f"{FILLER}\n{KEY}\n{MAIL} {FILLER}"}
    api.add(json.dumps(value) if prompted else Call("final_result", value))
    output_type = PromptedOutput(Contact) if prompted else Contact
    heard, output = await events_of(
        Agent(MODEL, output_type=output_type, capabilities=[Guardrails(mask=ALL)])
    )
    assert output == Contact(f"{FILLER}\n[redacted]\n[email] {FILLER}")
    assert "[email]" in heard
    assert not any(text in heard for text in ("kim", "canary"))


@pytest.mark.parametrize(
    "result",
    [
        MAIL,
        {MAIL: 1, "lee@example.org": 2, "api_key": "kim.oak", "card": 4000123456789017},
        [Contact(MAIL)],
        ToolReturn("ok", content=[MAIL, BinaryContent(MAIL.encode(), "text/csv")], metadata={"who": MAIL}),
        json.dumps([f"\n{KEY}", MAIL]),
    ],
    ids=lambda result: type(result).__name__,
)
async def test_what_is_masked_is_neither_sent_nor_stored(api, tmp_path, result):
    def look_up():
        return result

    api.add(Call("look_up", {}), "Done.")
    agent = Agent(
        MODEL, tools=[look_up], capabilities=[Guardrails(mask=ALL)], store=f"sqlite:///{tmp_path}/a.db"
    )
    run = await agent.run([f"I am {MAIL}", BinaryContent(KEY.encode(), "text/plain")], session_id="s")
    assert "[email]" in api.requests[1].tool_results[0]
    assert api.requests[0].user_texts[0].startswith("I am [email]")
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")
    everything = stored + repr(run.all_messages()) + str(api.requests[1].body)
    assert not any(text in everything for text in ("kim.oak", "canary", "4000123456789017", "BinaryContent"))


@pytest.mark.parametrize("failure", [ModelRetry(MAIL), ToolFailed(MAIL), OutcomeUnknown("It was cut.", MAIL)])
async def test_a_failure_is_masked_for_the_model_and_in_the_transcript(api, failure):
    def look_up():
        raise failure

    api.add(Call("look_up", {}), "Done.")
    run = await Agent(MODEL, tools=[look_up], capabilities=[Guardrails(mask=ALL)]).run("Go")
    assert "[email]" in api.requests[1].tool_results[0]
    assert MAIL not in repr(run.all_messages()) + str(api.requests[1].body)


def test_json_with_nothing_to_mask_is_left_as_it_is():
    assert Mask(ALL, []).text('{"token": null,  "n": 1}') == '{"token": null,  "n": 1}'


async def test_mask_in_narrows_it(api):
    api.add(MAIL)
    result = await Agent(MODEL, capabilities=[Guardrails(mask="email", mask_in="prompts")]).run(MAIL)
    assert (api.requests[0].user_texts, api.requests[0].stream, result.output) == (["[email]"], False, MAIL)


async def test_a_prompt_that_cannot_be_masked_is_refused():
    with pytest.raises(GuardrailBlocked, match="Pass it as the prompt"):
        await Agent("test", capabilities=[Guardrails(mask="email")]).run(
            message_history=[ModelRequest.user_text_prompt(MAIL)]
        )


@pytest.mark.parametrize("error", [ToolFailed, ModelRetry, OutcomeUnknown, LookupError])
@pytest.mark.parametrize("raised_by", ["the tool", "a handoff's tool"])
async def test_a_failure_is_masked_in_its_receipt(error, raised_by):
    def find() -> str:
        raise error(f"Nobody is {MAIL} or badge-77.")

    agent = Agent(scripted(call("find"), "done"), name="finder", tools=[find])
    agent = agent if raised_by == "the tool" else caller(agent)
    with suppress(LookupError):
        guard = Guardrails(mask=ALL, mask_patterns=r"badge-\d+")
        await agent.run("Go", session_id="s", capabilities=[guard])
    stored = [await agent.store.entries(info.id) for info in await agent.store.sessions()]
    receipts = [entry.receipt for entries in stored for entry in entries if hasattr(entry, "receipt")]
    assert any(receipt.reason.endswith("Nobody is [email] or [redacted].") for receipt in receipts)
    assert MAIL not in repr(receipts)


async def test_a_targets_refusal_is_masked_and_the_mask_stays_with_its_turn():
    def refuse(args):
        raise ToolFailed(f"That is {MAIL}'s.")

    find = tool(name="find", effects=["files.read"], target=refuse)(lambda: "found")
    agent = Agent("test", tools=[find])
    masked = await agent.run("Go", capabilities=[Guardrails(mask=ALL)])
    assert (masked.receipts[0].reason, MAIL in repr(masked.messages)) == ("That is [email]'s.", False)
    assert MAIL in (await agent.run("Go")).receipts[0].reason
