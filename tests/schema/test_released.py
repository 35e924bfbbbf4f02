"""Schemas and argument digests are what the released version made of the same tools.

A stored approval holds for one digest, so a changed digest would lose calls that wait. released.json was
recorded from commit add8130 and is never recorded again. Order counts: a provider's cache is keyed on bytes.
"""

import json
from hashlib import sha256
from pathlib import Path

import pytest

from tests.llm.support import ANTHROPIC, CHAT, GEMINI, ask
from tests.schema.cases import CASES
from turnbuckle._text import canonical_json, to_json
from turnbuckle.exceptions import UserError
from turnbuckle.schema.cli_dialects import for_codex, for_mcp
from turnbuckle.schema.example import example

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text(encoding="utf-8"))

WIRES = {
    "openai": (CHAT, None),
    "openai strict": (CHAT, True),
    "anthropic": (ANTHROPIC, None),
    "anthropic strict": (ANTHROPIC, True),
    "gemini": (GEMINI, None),
}

# Providers refused an array with no `items`, which is how a tuple went out. See test_portable.py.
CORRECTED_ON_THE_WIRE = {"pair"}

each_tool = pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)


def assert_as_released(tool, what, value):
    assert to_json(value).decode() == to_json(RELEASED[f"{tool.name}: {what}"]).decode()


@each_tool
def test_argument_digests(case):
    tool, *calls = case
    encoded = [canonical_json([tool.name, tool.validate(json.dumps(arguments))]) for arguments in calls]
    assert_as_released(tool, "digests", [[each.decode(), sha256(each).hexdigest()] for each in encoded])


@each_tool
def test_schemas_and_their_examples(case):
    tool = case[0]
    schema = tool.definition.parameters_json_schema
    assert_as_released(tool, "schema", schema)
    assert_as_released(tool, "examples", [example(schema, seed) for seed in range(2)])
    assert_as_released(tool, "mcp", for_mcp(schema))
    assert_as_released(tool, "codex", for_codex(tool.description, schema))


@pytest.mark.parametrize("tool", [t for t, *_ in CASES if t.name not in CORRECTED_ON_THE_WIRE], ids=repr)
async def test_wire_schemas(api, tool):
    for wire, (model, strict) in WIRES.items():
        try:
            await ask(model, function_tools=[tool.replace(strict=strict).definition])
        except UserError:
            assert_as_released(tool, wire, "refused")
        else:
            assert_as_released(tool, wire, api.requests[-1].tools[tool.name])
