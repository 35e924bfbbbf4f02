"""`TestModel` and `FunctionModel`, asked as the host asks them."""

import threading

import jsonschema
import pytest

from turnbuckle.exceptions import UserError
from turnbuckle.messages import (
    MessageList,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RetryPromptPart,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from turnbuckle.models.test import TestModel
from turnbuckle.schema.example import example
from turnbuckle.tools import ToolDefinition, tool
from turnbuckle.tools._schema import type_schema, wrapped
from turnbuckle.turn.definitions import OutputObjectDefinition
from turnbuckle.usage import RequestUsage


@tool
def stock(sku: str, count: int, exact: bool, note: str = ""): ...


TOOLS = [stock.definition, ToolDefinition("ping"), ToolDefinition("load_capability")]
PROMPT = ModelRequest([UserPromptPart("How many are left?")], run_id="one")
NUMBERS = wrapped(type_schema(list[int])).json_schema


async def ask(model, *messages, emit=None, **parameters):
    return await model.request(
        MessageList([PROMPT, *messages]), {}, ModelRequestParameters(**parameters), emit
    )


def calls(response):
    return [(call.tool_name, call.args) for call in response.tool_calls]


async def test_it_calls_the_tools_retries_and_then_reports_their_results():
    model = TestModel()
    history = [await ask(model, function_tools=TOOLS)]
    assert calls(history[0]) == [("stock", {"sku": "a", "count": 0, "exact": False}), ("ping", {})]
    history.append(ModelRequest([ToolReturnPart("stock", 4), RetryPromptPart("No.", "ping")]))
    history.append(await ask(model, *history, function_tools=TOOLS))
    assert calls(history[-1]) == [("ping", {})]
    history.append(ModelRequest([ToolReturnPart("ping", "pong"), UserPromptPart("From the tool.")]))
    answer = await ask(model, *history, function_tools=TOOLS)
    assert answer.text == '{"stock":4,"ping":"pong"}'
    assert answer.usage.input_tokens > history[0].usage.input_tokens
    assert answer.usage.output_tokens > 0
    assert model.last_model_request_parameters.function_tools == TOOLS
    assert len((await ask(model, *history, answer, PROMPT, function_tools=TOOLS)).tool_calls) == 2


async def test_a_prompt_after_an_interrupted_call_is_a_new_prompt():
    called = ModelResponse([ToolCallPart("ping")], run_id="one")
    closed = ModelRequest(
        [ToolReturnPart("ping", "", outcome="interrupted"), UserPromptPart("Hi")], run_id="two"
    )
    assert calls(await ask(TestModel(["ping"]), called, closed, function_tools=TOOLS)) == [("ping", {})]


async def test_it_streams_word_by_word():
    events = []
    await ask(TestModel(call_tools=[]), emit=events.append, function_tools=TOOLS)
    assert events == [
        PartStartEvent(0, TextPart("success ")),
        *(PartDeltaEvent(0, TextPartDelta(word)) for word in ("(no ", "tool ", "calls)")),
        PartEndEvent(0, TextPart("success (no tool calls)")),
    ]


@pytest.mark.parametrize(("options", "value"), [({}, 0), ({"seed": 3}, 3), ({"custom_output_args": [7]}, 7)])
async def test_typed_output(options, value):
    by_tool = await ask(
        TestModel(**options), output_tools=[ToolDefinition("out", NUMBERS)], allow_text_output=False
    )
    assert calls(by_tool) == [("out", {"response": [value]})]
    as_text = await ask(
        TestModel(**options), output_mode="native", output_object=OutputObjectDefinition(NUMBERS)
    )
    assert as_text.text == f'{{"response":[{value}]}}'


@pytest.mark.parametrize(
    ("options", "parameters", "message"),
    [
        ({"call_tools": ["stok"]}, {"function_tools": TOOLS}, "Did you mean 'stock'"),
        ({"call_tools": "stock"}, {}, "list of names"),
        ({"custom_output_text": "a", "custom_output_args": 1}, {}, "not both"),
        ({"custom_output_text": "a"}, {"allow_text_output": False}, "not text"),
        ({"custom_output_args": 1}, {}, "is text"),
    ],
)
async def test_contradictions_are_refused(options, parameters, message):
    with pytest.raises(UserError, match=message):
        await ask(TestModel(**options), **parameters)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["integer", "null"], "minimum": 3, "maximum": 4},
        {"type": "number", "exclusiveMinimum": 0.1, "maximum": 0.2},
        {"type": "integer", "exclusiveMaximum": 0, "multipleOf": 2.5},
        {"type": "string", "minLength": 4, "maxLength": 4},
        {"type": "object", "minProperties": 2, "additionalProperties": {"type": "boolean"}},
        {"type": "array", "maxItems": 0},
        {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"required": ["b"]}]},
        {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}},
            "required": ["kids"],
        },
    ],
)
def test_examples_fit_raw_schemas(schema):
    for seed in (0, 1, 2, 60, -1):
        jsonschema.validate(example(schema, seed), schema)


async def test_a_plain_function_serves_both_kinds_of_request():
    def reply(messages, info):
        assert threading.current_thread() is not threading.main_thread()
        return f"{info.instructions} {messages[0].parts[0].content} {info.function_tools[0].name}"

    events = []
    response = await ask(FunctionModel(reply), emit=events.append, instructions="Hi.", function_tools=TOOLS)
    assert (response.text, response.model_name) == ("Hi. How many are left? stock", "function:reply:")
    assert events == [PartStartEvent(0, response.parts[0]), PartEndEvent(0, response.parts[0])]
    assert response.usage.output_tokens == 6


async def test_stated_usage_is_kept_and_other_replies_are_refused():
    async def reply(messages, info):
        return ModelResponse([TextPart("a")], usage=RequestUsage(input_tokens=9))

    assert (await ask(FunctionModel(reply))).usage == RequestUsage(input_tokens=9)
    with pytest.raises(UserError, match="not None"):
        await ask(FunctionModel(lambda messages, info: None))


async def test_a_stream_function_serves_both_kinds_of_request():
    async def stream(messages, info):
        yield {0: DeltaThinkingPart(content="Hm")}
        yield "One "
        yield "moment."
        yield {
            0: DeltaToolCall("stock", '{"sku":', tool_call_id="a"),
            1: DeltaToolCall("ping", tool_call_id="b"),
        }
        yield {0: DeltaToolCall(json_args='"K1"}')}

    events = []
    model = FunctionModel(stream_function=stream)
    parts = (
        ThinkingPart("Hm"),
        TextPart("One moment."),
        ToolCallPart("stock", '{"sku":"K1"}', "a"),
        ToolCallPart("ping", "", "b"),
    )
    assert (await ask(model)).parts == (await ask(model, emit=events.append)).parts == parts
    assert events[1:3] == [PartStartEvent(1, TextPart("One ")), PartDeltaEvent(1, TextPartDelta("moment."))]
    assert [event.part for event in events if isinstance(event, PartEndEvent)] == list(parts)
