"""A schema reaches each provider in the subset that it takes, and still means the same."""

import copy
import json

import jsonschema
import pytest

from tests.llm.support import ANTHROPIC, CHAT, GEMINI, RESPONSES, ask
from turnbuckle.exceptions import UserError
from turnbuckle.testing import Call
from turnbuckle.turn.definitions import OutputObjectDefinition, ToolDefinition


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


COUNT = {"type": "integer", "default": 1, "minimum": 1}
CRATES = {
    **record("root", root=ref("Crate")),
    "$defs": {"Crate": record("inner", "size", inner={"type": "array", "items": ref("Crate")}, size=COUNT)},
}
SEND = {
    **record(
        "via",
        via={"oneOf": [ref("Van"), ref("Rail")], "discriminator": {"propertyName": "kind"}},
        copies=COUNT,
        note={"anyOf": [{"type": "string"}, {"type": "null"}], "default": "none"},
    ),
    "$defs": {
        "Van": record("kind", kind={"const": "van"}, doors=COUNT),
        "Rail": record("kind", kind={"const": "rail"}),
    },
}
LABELS = record("labels", labels={"type": "object", "additionalProperties": {"type": "string"}})


async def sent(api, model, schema, strict=None):
    original = copy.deepcopy(schema)
    await ask(model, function_tools=[ToolDefinition("pack", schema, strict=strict)])
    assert schema == original
    return api.requests[-1].tools["pack"]


def fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize("model", [CHAT, RESPONSES, ANTHROPIC])
@pytest.mark.parametrize("schema", [CRATES, SEND, LABELS])
async def test_without_strict_a_schema_goes_as_it_is(api, model, schema):
    assert await sent(api, model, schema) == schema


@pytest.mark.parametrize("model", [CHAT, RESPONSES])
async def test_strict_mode_asks_for_null_and_the_default_comes_back(api, model):
    written = {"via": {"kind": "van", "doors": None}, "copies": None, "note": None}
    schema = await sent(api, model, SEND, strict=True)
    assert fits(written, schema)
    assert not any(fits({**written, **wrong}, schema) for wrong in ({"x": 1}, {"via": {"kind": "air"}}))
    assert not any(f'"{word}"' in json.dumps(schema) for word in ("oneOf", "default", "discriminator"))
    assert schema["required"] == ["via", "copies", "note"]
    api.add(Call("pack", written))
    response = await ask(model, function_tools=[ToolDefinition("pack", SEND, strict=True)])
    assert response.tool_calls[0].args_as_dict() == {"via": {"kind": "van"}, "note": None}


async def test_native_output_is_strict_where_it_can_be(api):
    api.add('{"via": {"kind": "rail"}, "copies": null}', "{}")
    response = await ask(CHAT, output_mode="native", output_object=OutputObjectDefinition(SEND))
    await ask(CHAT, output_mode="native", output_object=OutputObjectDefinition(LABELS))
    formats = [request.body["response_format"]["json_schema"] for request in api.requests]
    assert [format["strict"] for format in formats] == [True, False]
    assert formats[1]["schema"] == LABELS
    assert json.loads(response.text) == {"via": {"kind": "rail"}}


@pytest.mark.parametrize(
    ("model", "schema", "why"),
    [
        (CHAT, LABELS, "open keys"),
        (ANTHROPIC, LABELS, "open keys"),
        (ANTHROPIC, CRATES, "recursive"),
        (RESPONSES, record("a", a={}), "one type"),
        (GEMINI, record("a", a={"$ref": "https://schemas.invalid/a"}), "does not lead"),
        (GEMINI, {"type": "object", "properties": ["a"]}, "not valid"),
    ],
)
async def test_what_cannot_be_converted_is_named_before_sending(api, model, schema, why):
    with pytest.raises(UserError, match=f"'pack'.*{why}"):
        await sent(api, model, schema, strict=True)
    assert api.requests == []


@pytest.mark.parametrize("model", [CHAT, GEMINI])
@pytest.mark.parametrize("rooted", [False, True])
async def test_recursion_is_kept(api, model, rooted):
    schema = await sent(api, model, {**ref("Crate"), "$defs": CRATES["$defs"]} if rooted else CRATES, True)
    for size, valid in ((2, True), ("big", False)):
        crate = {"size": 1, "inner": [{"size": size, "inner": []}]}
        assert fits(crate if rooted else {"root": crate}, schema) is valid
    assert schema["type"] == "object"
    assert schema["$defs"]["Crate"]["required"] == (["size"] if model == GEMINI else ["inner", "size"])


async def test_a_rule_that_has_to_go_is_described(api):
    schema = await sent(api, ANTHROPIC, record(copies=COUNT), strict=True)
    assert schema["properties"]["copies"] == {"type": "integer", "description": "(default: 1, minimum: 1)"}


async def test_geminis_subset(api):
    properties = {
        "floor": {"enum": [1, 2]},
        "kind": {"const": "box"},
        "note": {"type": ["string", "null"]},
        "floors": {"type": "array", "items": {"$ref": "#/properties/floor"}},
        "const": {"type": "string", "title": "Named like a keyword"},
    }
    extras = {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False}
    assert await sent(api, GEMINI, record(**properties) | extras) == {
        **record(
            floor={"enum": [1, 2], "type": "integer"},
            kind={"enum": ["box"], "type": "string"},
            note={"anyOf": [{"type": "string"}, {"type": "null"}]},
            floors={"type": "array", "items": ref("floor")},
            const={"type": "string"},
        ),
        "$defs": {"floor": {"enum": [1, 2], "type": "integer"}},
    }
