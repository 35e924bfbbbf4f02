"""A file as people save it loads like a clean one, or the error names the cause."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from turnbuckle.exceptions import UserError

TEXT = "Grüß dich 😀\nBye\n"
SPECS = {
    "agent.yaml": "model: test\ninstructions: |\n  Grüß dich 😀\n  Bye\nretries: 2\n",
    "agent.JSON": json.dumps({"model": "test", "instructions": TEXT, "retries": 2}, indent="\t"),
    "agent.yml": json.dumps({"model": "test", "instructions": TEXT, "retries": 2}, indent=2),
}


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_encodings_and_line_endings(load, name, newline, encoding):
    agent = load(SPECS[name].replace("\n", newline).encode(encoding), name)
    assert (agent.model, agent.instructions, agent.retries) == ("test", TEXT, 2)


def test_an_older_encoding_is_named_and_not_guessed(refusal):
    message = refusal("model: test\nname: café".encode("cp1252"))
    assert message == "agent.yaml: Line 2 is not UTF-8 text. Save it as UTF-8."


@pytest.mark.parametrize("word", ["no", "On", "True", "007", "1.10", "1e3", "2030-01-31", "12:30"])
def test_where_text_is_wanted_it_stays_as_typed(load, word):
    agent = load(f"name: &word {word}\ninstructions: [*word]")
    assert agent.name == agent.instructions == word


def test_quotes_that_an_editor_curled_are_still_quotes(load):
    agent = load("name: “a” or “b”\npolicy: {deny: [“shell.*”, ‘file.write’]}")
    assert (agent.name, agent.policy.deny) == ("“a” or “b”", ("shell.*", "file.write"))


def test_free_form_values_follow_yaml_1_2(load):
    agent = load("model_settings: {extra_body: {a: no, b: true, c: 1.5, d: '2', e: null, f: 007}}")
    assert agent.model_settings["extra_body"] == {
        "a": "no",
        "b": True,
        "c": 1.5,
        "d": "2",
        "e": None,
        "f": "007",
    }


def test_anchors_merges_and_document_markers(load):
    agent = load("""
        ---
        x-careful: &careful {temperature: 0, seed: 1}
        model_settings:
          seed: 2
          <<: *careful
        tools:
        ---
    """)
    assert agent.model_settings == {"temperature": 0, "seed": 2}


PIECES = [
    *("model", "tools", "runtime", "policy", "grants", "effect", "handoffs", "capabilities", "Capability"),
    *(
        "retries",
        "store",
        "output_schema",
        "agent",
        "test",
        "1",
        "no",
        "&a ",
        "*a",
        "<<",
        "${",
        "!",
        "%YAML 9.9",
    ),
    *(
        ": ",
        ": ",
        ":\n  ",
        "\n",
        "\n- ",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "'",
        '"',
        "\\U",
        "|",
        "? ",
        "\t",
        "\x85",
        "---",
    ),
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from(["agent.yaml", "agent.json"]))
def test_any_text_loads_or_is_refused_as_the_author_s_mistake(load, pieces, name):
    with suppress(UserError):
        assert load("".join(pieces).encode(), name).source.endswith(name)
