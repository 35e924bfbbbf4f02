"""Typed output and its validators."""

from dataclasses import dataclass

import pydantic
import pytest

from turnbuckle import (
    Agent,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    StructuredDict,
    TextOutput,
    ToolOutput,
    UnexpectedModelBehavior,
)
from turnbuckle.testing import Call, Reply

MODEL = "gpt-4o-mini"


@dataclass
class Box:
    size: int


class Crate(pydantic.BaseModel):
    label: str
    inner: list["Crate"] = []


def double(size: int) -> int:
    return size * 2


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("output_type", "reply", "expected"),
    [
        (Box, Call("final_result", {"size": 3}), Box(3)),
        (Box, '```json\n{"size": 3}\n```', Box(3)),
        (int, Call("final_result", {"response": 3}), 3),
        (list[Box], Call("final_result", {"response": [{"size": 1}]}), [Box(1)]),
        (Box | None, Call("final_result", {"response": None}), None),
        (
            Crate,
            Call("final_result", {"label": "a", "inner": [{"label": "b"}]}),
            Crate(label="a", inner=[Crate(label="b")]),
        ),
        ([Box, Crate], Call("final_result_Crate", {"label": "a"}), Crate(label="a")),
        (Box | str, "No box.", "No box."),
        (ToolOutput(Box, name="pack"), Call("pack", {"size": 2}), Box(2)),
        (NativeOutput(Box), '{"size": 4}', Box(4)),
        (PromptedOutput(Box), 'Here:\n```\n{"size": 5}\n```', Box(5)),
        (StructuredDict(SCHEMA), Call("final_result", {"n": 1}), {"n": 1}),
        (TextOutput(str.split), "a b", ["a", "b"]),
        (double, Call("final_result", {"size": 4}), 8),
    ],
)
async def test_each_form_of_output_type(api, output_type, reply, expected):
    api.add(reply)
    agent = Agent(MODEL, output_type=output_type)
    assert (await agent.run("go", session_id="s")).output == expected
    assert (await agent.resume("s")).output == expected


async def test_the_schema_reaches_the_provider_in_the_way_that_was_asked_for(api):
    api.add(Call("final_result", {"size": 1}), '{"size": 1}', '{"size": 1}')
    for output_type in (Box, NativeOutput(Box), PromptedOutput(Box)):
        await Agent(MODEL).run("go", output_type=output_type)

    as_tool, native, prompted = api.requests
    assert (as_tool.tool_names, as_tool.tool_required) == (["final_result"], True)
    assert "size" in native.output_schema["properties"]
    assert '"size"' in prompted.instructions
    assert prompted.output_schema is None


async def test_wrong_output_goes_back_to_the_model(api):
    api.add(
        "A box.", Call("final_result", {"size": "big"}), *(Call("final_result", {"size": n}) for n in (0, 2))
    )
    agent = Agent(MODEL, output_type=Box, retries={"output": 3})

    @agent.output_validator
    async def positive(ctx, box):
        if box.size < 1:
            raise ModelRetry(f"Too small, try {ctx.retry}.")
        return Box(box.size * 10)

    assert (await agent.run("go")).output == Box(20)
    last = api.requests[-1]
    assert "calling final_result" in last.user_texts[-1]
    assert "size" in last.tool_results[0]
    assert "Too small, try 2" in last.tool_results[1]


async def test_output_retries_are_bounded(api):
    api.respond(lambda _: "rude")
    agent = Agent(MODEL)

    @agent.output_validator
    def polite(text):
        raise ModelRetry("Be polite.")

    with pytest.raises(UnexpectedModelBehavior, match="Be polite"):
        await agent.run("go")
    assert len(api.requests) == 2


async def test_calls_beside_the_output_run_and_the_history_stays_paired(api):
    api.add(Reply(calls=[Call("final_result", {"size": 1}), Call("double", {"size": 2})]))
    result = await Agent(MODEL, output_type=Box, tools=[double]).run("go")

    assert result.output == Box(1)
    assert [part.tool_name for part in result.all_messages()[-1].parts] == ["final_result", "double"]
    assert result.all_messages()[-1].parts[1].content == 4
