"""Validation, examples and every provider's dialect read a reference in the same way."""

import pytest

from tests.llm.support import CHAT, GEMINI, ask
from turnbuckle import Agent
from turnbuckle.tools import Tool

COUNT = {"type": "integer", "minimum": 7}


@pytest.mark.parametrize(
    ("ref", "defs"),
    [
        ("#/$defs/in~1out", {"in/out": COUNT}),
        ("#/$defs/a~01", {"a~1": COUNT, "a/": {"type": "string"}}),
        ("#/$defs/Page%5Bint%5D", {"Page[int]": COUNT}),
        ("#/%24defs/count", {"count": COUNT}),
        ("#/$defs/either/anyOf/1", {"either": {"anyOf": [{"type": "string"}, COUNT]}}),
        ("#count", {"other": {"$anchor": "count", **COUNT}}),
        ("urn:example:pack#/$defs/count", {"count": COUNT}),
    ],
)
async def test_a_reference_leads_to_one_place(api, ref, defs):
    properties = {"n": {"$ref": ref}}
    schema = {"$id": "urn:example:pack", "properties": properties, "required": ["n"], "$defs": defs}
    pack = Tool.from_schema(lambda n: n, "pack", None, schema, strict=True)
    assert pack.validate({"n": "8"}) == {"n": 8}
    assert (await Agent("test", tools=[pack]).run("Go")).output == '{"pack":7}'
    for model in (CHAT, GEMINI):
        await ask(model, function_tools=[pack.definition])
        assert list(api.requests[-1].tools["pack"]["$defs"].values()) == [COUNT]
