"""`turnbuckle doctor --model`."""

import base64
import json
import re
import zlib

import pytest

from turnbuckle.cli import main
from turnbuckle.testing import Call, Error, Reply

COUNTED = ", ".join(map(str, range(1, 13)))
RIGHT = [
    "Paris.",
    COUNTED,
    Call("stock", {"item": "bolts"}),
    "731.",
    Call("final_result", {"name": "Ann", "age": 34}),
]
MODEL = "anthropic:claude-haiku-4-5"


@pytest.fixture
def check(capsys):
    def run(model=MODEL, *, status):
        assert main(["doctor", "--model", model, "--json"]) == status
        checks = json.loads(capsys.readouterr().out)["checks"]
        return [each["result"] for each in checks], [each["note"] for each in checks]

    return run


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        "openai-chat:gpt-4o",
        "openai-responses:gpt-5.4",
        "google:gemini-2.5-pro",
        "bedrock:qwen.qwen3-vl",
    ],
)
def test_a_model_that_does_everything_passes(api, check, model):
    api.add(*RIGHT, "Green")
    assert check(model, status=0)[0] == ["passed"] * 5
    assert [request.stream for request in api.requests] == [False, True, False, False, False, False]
    assert all("2048" in json.dumps(request.body) for request in api.requests)


def test_the_table_and_the_image(api, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TURNBUCKLE_STORE", str(tmp_path / "mine.db"))
    api.add(*RIGHT, "Green")
    assert main(["doctor", "--model", MODEL]) == 0
    table = capsys.readouterr().out
    assert f"Model {MODEL}, through provider_anthropic_messages" in table
    assert re.search(r"streaming +passed +\d+\.\d +The text came in 12 pieces", table)
    assert "Responses: 6. Tokens: 60 in, 30 out, about $0.0002." in table
    assert not (tmp_path / "mine.db").exists()
    image = base64.b64decode(api.requests[-1].body["messages"][0]["content"][1]["source"]["data"])
    assert zlib.decompress(image.partition(b"IDAT")[2]).count(bytes([0, 160, 0])) == 64 * 64


def test_wrong_answers_are_told_from_refused_requests(api, check):
    api.add("Lyon", Error(404, "No streams here"), "About 40.", "Ann", "Ann", "Red")
    results, notes = check(status=1)
    assert results == ["wrong", "failed", "wrong", "wrong", "wrong"]
    assert "Expected Paris, but the model answered 'Lyon'" in notes[0]
    assert "HTTP 404: No streams here" in notes[1]
    assert "Expected a call of the tool" in notes[2]


@pytest.mark.parametrize(
    ("refusal", "result", "status"),
    [
        (Error(400, "This model does not support image input"), "unsupported", 0),
        (Error(402, "Pay"), "failed", 1),
    ],
)
def test_a_model_need_not_take_images(api, check, refusal, result, status):
    api.respond(lambda request: refusal if "base64" in str(request.body) else "I see no image.")
    api.add(*RIGHT)
    assert check(status=status)[0] == ["passed"] * 4 + [result]


def test_a_model_that_calls_for_ever_is_stopped_and_its_use_is_counted(api, capsys):
    api.add("Paris", Reply([COUNTED]), *[Call("stock", {"item": "bolts"})] * 3, RIGHT[-1], "Green")
    assert main(["doctor", "--model", MODEL]) == 1
    table = capsys.readouterr().out
    assert re.search(r"in one piece.*\ntool call +wrong.*\ntyped output +passed", table)
    assert "Responses: 7." in table


def test_a_change_that_the_provider_needed_is_reported(api, check):
    api.add(*RIGHT[:-1], Error(400, "tool_choice 'required' is not supported"), RIGHT[-1], "Green")
    results, notes = check("vllm:picky", status=0)
    assert results[3] == "passed"
    assert "refused" in notes[3]


def test_a_refused_key_ends_the_check_and_is_not_shown(api, capsys, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hush-hush")
    api.add(Error(401, "hush-hush is \x1b[31mwrong"))
    assert main(["doctor", "--model", MODEL]) == 1
    said = "".join(capsys.readouterr())
    assert re.search(r"text +failed.*ANTHROPIC_API_KEY", said)
    assert (said.count("skipped"), len(api.requests)) == (4, 1)
    assert "hush" not in said
    assert "\x1b" not in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["antropic:claude"], "Did you mean 'anthropic'"),
        ([MODEL, "--probe"], "not a runtime"),
        ([""], "names no model"),
    ],
)
def test_mistakes_are_named_before_anything_is_sent(api, capsys, words, message):
    assert main(["doctor", "--model", *words]) == 2
    assert message in capsys.readouterr().err
    assert not api.requests
