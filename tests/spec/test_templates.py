import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass

import pytest

from turnbuckle import Agent
from turnbuckle.exceptions import MissingExtraError, SpecError, TurnbuckleWarning, UserError
from turnbuckle.models.test import TestModel

pytestmark = pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")

ROOM = {"type": "object", "properties": {"number": {"type": "integer"}}}
SCHEMA = {
    "type": "object",
    "properties": {"guest": {"type": "string"}, "rooms": {"type": "array", "items": ROOM}},
    "required": ["guest"],
}


def told(instructions, deps=None, **spec):
    model = TestModel()
    Agent.from_spec({"instructions": instructions, **spec}, model=model).run_sync("Hello", deps=deps)
    return model.last_model_request_parameters.instructions


@dataclass
class Room:
    number: int


@dataclass
class Stay:
    guest: str
    rooms: list[Room]
    database: sqlite3.Connection


def test_a_template_is_filled_in_from_a_mapping_or_an_object():
    texts = ["Greet {{guest}}.{{#each rooms}} Room {{number}}.{{/each}}", "Be brief."]
    assert told(texts, {"guest": "O'Hara & <Co>"}, deps_schema=SCHEMA) == "Greet O'Hara & <Co>.\n\nBe brief."
    with closing(sqlite3.connect(":memory:")) as database:
        stay = Stay("Ann", [Room(7), Room(8)], database)
        assert told(texts, stay, deps_schema=SCHEMA) == "Greet Ann. Room 7. Room 8.\n\nBe brief."


def test_each_turn_has_its_own_values():
    model = TestModel()
    agent = Agent.from_spec({"instructions": "Greet {{guest}}.", "deps_schema": SCHEMA}, model=model)
    for guest in ("Ann", "Bo"):
        agent.run_sync("Hello", deps={"guest": guest})
        assert model.last_model_request_parameters.instructions == f"Greet {guest}."


def test_values_are_never_read_as_templates_or_variables(monkeypatch):
    monkeypatch.setenv("MOTTO", "{{guest}} first")
    said = told(r"${MOTTO}, {{guest}}, \{{guest}}", {"guest": "${MOTTO} {{rooms}}"}, deps_schema=SCHEMA)
    assert said == "{{guest}} first, ${MOTTO} {{rooms}}, {{guest}}"
    assert told("${MOTTO}") == "{{guest}} first"


@pytest.mark.parametrize("text", ["Greet {{guest}}", "{{ stay.guest }}", "{{#if late}}Hurry.{{/if}}"])
def test_without_a_schema_the_braces_stay_and_get_a_warning(tmp_path, text):
    (tmp_path / "agent.yaml").write_text(f"model: test\ninstructions: '{text}'")
    with pytest.warns(TurnbuckleWarning, match="agent.yaml:2: instructions: .*add deps_schema"):
        Agent.from_file(tmp_path / "agent.yaml")
    with pytest.warns(TurnbuckleWarning):
        assert told(text) == text


@pytest.mark.parametrize("text", ['Reply {{"ok": true}}', "Keep ${{ github.sha }}", "Use style={{color: 1}}"])
def test_other_braces_get_no_warning(text):
    assert told(text) == text


def test_a_template_in_a_description_gets_a_warning():
    with pytest.warns(TurnbuckleWarning, match="description: .*Only instructions"):
        told("Be brief.", description="Helps {{guest}}.", deps_schema=SCHEMA)


@pytest.mark.parametrize(
    ("text", "schema", "said"),
    [
        ("{{gest}}", SCHEMA, "instructions: .*'gest'.*Did you mean 'guest'"),
        ("{{#if guest}}", SCHEMA, "instructions: This is not a valid template: Unclosed block"),
        (
            "{{guest}}",
            {"properties": ["guest"]},
            "deps_schema.properties: This is not valid in a JSON Schema",
        ),
    ],
)
def test_a_mistake_is_found_on_loading(text, schema, said):
    with pytest.raises(SpecError, match=said):
        Agent.from_spec({"model": "test", "instructions": text, "deps_schema": schema})


@pytest.mark.parametrize("deps", [None, {"rooms": []}])
def test_a_turn_without_a_required_value_is_refused(deps):
    with pytest.raises(UserError, match="requires 'guest'.*Pass deps="):
        told("Greet {{guest}}.", deps, deps_schema=SCHEMA)


def test_only_a_template_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_handlebars", None)
    assert told("Be brief.", deps_schema=SCHEMA) == "Be brief."
    with pytest.raises(MissingExtraError, match=r"turnbuckle\[templates\]"):
        told("{{guest}}", deps_schema=SCHEMA)
