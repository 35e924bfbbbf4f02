"""Valid schemas that providers refuse are sent in a form that they take, and validated as written."""

import json

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.llm.support import ANTHROPIC, CHAT, FORMATS, RESPONSES, ask
from turnbuckle import Agent
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.schema.walk import walk
from turnbuckle.testing import Call
from turnbuckle.tools import Tool
from turnbuckle.turn.definitions import OutputObjectDefinition

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def echo(schema, **options):
    return Tool.from_schema(lambda **arguments: arguments, "echo", "Say it back.", schema, **options)


async def offered(api, model, tool):
    await ask(model, function_tools=[tool.definition])
    schema = api.requests[-1].tools[tool.name]
    jsonschema.Draft202012Validator.check_schema(schema)
    return schema


def fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def results(result):
    parts = [part for message in result.all_messages() for part in message.parts]
    return [part.content for part in parts if part.part_kind in ("tool-return", "retry-prompt")]


VAN = record("kind", "doors", kind={"const": "van"}, doors=COUNT) | {"additionalProperties": False}
RAIL = record("kind", "line", kind={"const": "rail"}, line={"$ref": "#/oneOf/0/properties/doors"})
BY_VAN, BY_RAIL = {"kind": "van", "doors": 2}, {"kind": "rail", "line": 4}
DEFINED = {"Van": VAN, "Rail": record("kind", "line", kind={"const": "rail"}, line=COUNT)}
EITHER = [{"$ref": "#/$defs/Van"}, {"$ref": "#/$defs/Rail"}]

# The schema, arguments that fit, and arguments that only the original refuses.
ROOTS = {
    "oneOf": ({"oneOf": [VAN, RAIL]}, [BY_VAN, BY_RAIL], {"kind": "van", "line": 4}),
    "references": ({"anyOf": EITHER, "$defs": DEFINED}, [BY_VAN, BY_RAIL], {"kind": "rail"}),
    "behind a reference": (
        {"$ref": "#/$defs/Any", "$defs": DEFINED | {"Any": {"oneOf": EITHER}}},
        [BY_VAN, BY_RAIL],
        {"kind": "rail"},
    ),
    "one of two arguments": (
        record(id=COUNT, email=TEXT) | {"oneOf": [{"required": ["id"]}, {"required": ["email"]}]},
        [{"id": 1}, {"email": "a"}],
        {"id": 1, "email": "a"},
    ),
    "allOf": (
        {"allOf": [record("id", id=COUNT), {"anyOf": [record("a", a=TEXT), record("b", b=TEXT)]}]},
        [{"id": 1, "a": "x"}, {"id": 1, "b": "y"}],
        {"id": 1},
    ),
    "not": (record(a=TEXT, b=TEXT) | {"not": {"required": ["a", "b"]}}, [{"a": "x"}], {"a": "x", "b": "y"}),
}


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize(("schema", "good", "bad"), ROOTS.values(), ids=ROOTS)
async def test_a_union_at_the_root_goes_as_one_object(api, model, schema, good, bad):
    api.add(Call("echo", bad), *(Call("echo", arguments) for arguments in good), "Done.")
    refusal, *returned = results(await Agent(model, tools=[echo(schema)]).run("Go"))
    assert isinstance(refusal, str)
    assert returned == good
    sent = api.requests[0].tools["echo"]
    assert sent["type"] == "object"
    assert sent.keys().isdisjoint(["oneOf", "anyOf", "allOf", "not", "$ref"])
    assert all(fits(arguments, sent) and arguments.keys() <= sent["properties"].keys() for arguments in good)
    assert not any(fits({name: [] for name in arguments}, sent) for arguments in good)


async def test_the_model_is_told_which_arguments_go_together(api):
    sent = await offered(api, ANTHROPIC, echo({"anyOf": EITHER, "$defs": DEFINED}))
    assert sent == record(
        "kind", kind={"anyOf": [{"const": "van"}, {"const": "rail"}]}, doors=COUNT, line=COUNT
    )
    said, _, rule = api.requests[-1].body["tools"][0]["description"].partition("JSON Schema: ")
    assert said.startswith("Say it back.\n\n")
    rule = json.loads(rule)
    assert [fits(each, rule) for each in (BY_VAN, BY_RAIL, {"kind": "van", "line": 4})] == [True, True, False]


async def test_in_strict_mode_null_stands_for_the_other_choices_arguments(api):
    api.add(Call("echo", BY_VAN | {"line": None}), "Done.")
    result = await Agent(CHAT, tools=[echo({"oneOf": [VAN, RAIL]}, strict=True)]).run("Go")
    assert results(result) == [BY_VAN]
    assert api.requests[0].tools["echo"]["required"] == ["kind", "doors", "line"]


async def test_unions_that_share_members_do_not_multiply(api):
    defs = {f"L{n}": {"anyOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 2} for n in range(30)}
    tool = echo({"$ref": "#/$defs/L0", "$defs": defs | {"L30": record(a=TEXT)}})
    assert (await offered(api, ANTHROPIC, tool))["properties"] == {"a": TEXT}
    assert len(json.dumps(api.requests[-1].body)) < 100_000


@pytest.mark.parametrize("strict", [None, True])
@pytest.mark.parametrize("model", FORMATS)
async def test_a_tuple_has_items(api, model, strict):
    def move(to: tuple[float, float], label: tuple[str, int]): ...

    sent = await offered(api, model, Tool(move, strict=strict))
    assert sent["properties"]["to"]["items"] == {"type": "number"}
    assert sent["properties"]["label"]["items"] == {"anyOf": [TEXT, COUNT]}
    assert fits({"to": [1, 2.5], "label": ["a", 1]}, sent)


@pytest.mark.parametrize(
    ("draft", "given", "sent"),
    [
        (None, {"type": "array"}, {"type": "array", "items": {}}),
        (None, {"type": ["array", "null"], "items": True}, {"type": ["array", "null"], "items": {}}),
        (
            None,
            {"type": "array", "prefixItems": [TEXT], "items": False},
            {"type": "array", "prefixItems": [TEXT], "items": TEXT, "maxItems": 1},
        ),
        (
            DRAFT_7,
            {"type": "array", "items": [TEXT], "additionalItems": COUNT},
            {"type": "array", "prefixItems": [TEXT], "items": COUNT},
        ),
        (DRAFT_4, {"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        (DRAFT_4, {"maximum": 9, "exclusiveMaximum": False}, {"maximum": 9}),
    ],
)
async def test_arrays_and_older_drafts(api, draft, given, sent):
    def nested(inner):
        return record("outer", outer=record("inner", inner=inner))

    schema = nested(given) | ({"$schema": draft} if draft else {})
    assert await offered(api, RESPONSES, echo(schema)) == nested(sent)


async def test_a_reference_into_an_old_tuple_still_leads_there(api):
    pair = {"type": "array", "items": [COUNT, {"$ref": "#/properties/pair/items/0"}]}
    sent = await offered(api, CHAT, echo(record(pair=pair) | {"$schema": DRAFT_7}))
    assert [fits({"pair": pair}, sent) for pair in ([1, 2], [1, "a"])] == [True, False]


async def test_native_output_is_repaired_too(api):
    schema = record("name", "rest", name={"type": "string", "pattern": r"^\p{L}+$"}, rest={"type": "array"})
    await ask(CHAT, output_mode="native", output_object=OutputObjectDefinition(schema))
    sent = api.requests[-1].body["response_format"]["json_schema"]["schema"]["properties"]
    assert "pattern" not in sent["name"]
    assert sent["rest"]["items"] == {}


NAMES = {"page[cursor]": "page_cursor_2", "page_cursor": "page_cursor", "$filter": "filter"}
NAMES |= {"城市": "argument", "国家": "argument_2", "x" * 65: "x" * 56}


@pytest.mark.parametrize("model", [ANTHROPIC, "openrouter:anthropic/claude-sonnet-4.5"])
async def test_claude_gets_legal_names_and_the_tool_gets_its_own(api, model):
    schema = record("page[cursor]", **dict.fromkeys(NAMES, TEXT))
    schema["properties"]["$filter"] = {"$ref": "#/properties/page%5Bcursor%5D"}
    written = {wire: own for own, wire in NAMES.items()}
    api.add(Call("echo", written), "Done.")
    result = await Agent(model, tools=[echo(schema)]).run("Go")

    sent = api.requests[0].tools["echo"]
    assert (list(sent["properties"]), sent["required"]) == (list(written), ["page_cursor_2"])
    assert "城市" in sent["properties"]["argument"]["description"]
    assert [fits(written | {"filter": value}, sent) for value in ("a", 1)] == [True, False]
    assert results(result) == [{name: name for name in NAMES}]
    assert list(result.all_messages()[1].tool_calls[0].args_as_dict()) == list(NAMES)
    history = json.dumps(
        next(each for each in api.requests[1].body["messages"] if each["role"] == "assistant")
    )
    assert all(name in history for name in written)


async def test_other_models_get_the_names_as_they_are(api):
    assert list((await offered(api, CHAT, echo(record(**dict.fromkeys(NAMES, TEXT)))))["properties"]) == [
        *NAMES
    ]


async def test_an_output_with_an_alias_that_claude_refuses(api):
    class Person(BaseModel):
        name: str = Field(alias="Full Name")

    api.add(Call("final_result", {"Full_Name": "Ada"}))
    assert (await Agent(ANTHROPIC, output_type=Person).run("Who?")).output.name == "Ada"


async def test_an_argument_under_both_of_its_names_is_sent_back(api):
    api.add(Call("echo", {"a b": "1", "a_b": "2"}), "Done.")
    tool = echo(record(**{"a b": TEXT}) | {"additionalProperties": False})
    [refusal] = results(await Agent(ANTHROPIC, tools=[tool]).run("Go"))
    assert "'a_b' was unexpected" in refusal


# The pattern, a text that matches, one that does not, and whether providers are sent the pattern.
PATTERNS = [
    (r"^\p{L}+$", "Zoë", "R2", False),
    (r"^(?<year>\d{4})$", "2024", "24", False),
    (r"^(?!\.)[a-z.]+$", "a.b", ".ab", False),
    (r"^(a|b)\1$", "aa", "ab", False),
    (r"^[\w-.]+$", "a-b.c", "a b", False),
    (r"^\u{1F600}$", "😀", "u", False),
    (r"^\d+$", "12", "12\n", True),
    (r"^.$", "\ud800", "ab", True),
    (r"^\(?=a\\1$", "(=a\\1", "a", True),
    (r"\A(?P<n>\d+)\Z", "12", "A12Z", True),
]


@pytest.mark.parametrize(("pattern", "good", "bad", "is_sent"), PATTERNS, ids=range(len(PATTERNS)))
async def test_patterns(api, pattern, good, bad, is_sent):
    keyed = {"type": "object", "patternProperties": {pattern: COUNT}, "additionalProperties": False}
    schema = record(text={"type": "string", "pattern": pattern}, keyed=keyed, again={"$ref": "#"})
    tool = echo(schema | {"$schema": DRAFT_7})
    arguments = {"text": good, "keyed": {good: 1}}
    assert tool.validate({"again": arguments}) == {"again": arguments}
    for wrong in ({"text": bad}, {"keyed": {bad: 1}}, {"keyed": {good: []}}):
        with pytest.raises(ModelRetry):
            tool.validate({"again": wrong})

    sent = await offered(api, CHAT, tool)
    assert any(node.keys() & {"pattern", "patternProperties"} for node in walk(sent)) is is_sent
    assert is_sent or json.dumps(pattern) in sent["properties"]["text"]["description"]
    assert fits(arguments, sent)


async def test_the_test_model_fits_a_unicode_class():
    tool = echo(record("name", name={"type": "string", "pattern": r"^\p{Lu}\p{Ll}{2}$"}))
    assert results(await Agent("test", tools=[tool]).run("Go")) == [{"name": "Aaa"}]


@pytest.mark.parametrize(
    "schema",
    [
        record(a={"pattern": "("}),
        {"patternProperties": {"(": {}}},
        {"$schema": DRAFT_4, "patternProperties": {"(": {}}},
        {"patternProperties": {r"\p{L}": {}}, "unevaluatedProperties": False},
    ],
)
def test_a_pattern_that_cannot_be_matched_is_refused_when_the_tool_is_made(schema):
    with pytest.raises(UserError, match="JSON Schema is invalid"):
        echo(schema)
