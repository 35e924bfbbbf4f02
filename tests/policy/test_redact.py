import dataclasses
import json
from decimal import Decimal
from pathlib import PurePosixPath

import pydantic
import pytest

from turnbuckle.policy import redact, redact_text

SECRET = "Zq8x" * 6


@pytest.mark.parametrize(
    "template",
    [
        "Authorization: {}",
        "sent Bearer {} twice",
        "Cookie: {}\nHost: a",
        "postgres://{}@db/app",
        "https://a.test/?q=1&key={}&r=2",
        "https://a.test/?X-Amz-Signature={}",
        "export OPENAI_API_KEY={}; ls",
        "İİ AWS_SECRET_ACCESS_KEY = {} x",
        '{{"accessToken": "{}", "n": 1}}',
        '{{\\"password\\": \\"{}\\"}}',
        "{{'client_secret': '{}'}}",
        "login --password {} -v",
        "curl -u me:{} a.test",
    ],
)
def test_only_the_secret_goes(template):
    assert redact_text(template.format(SECRET)) == template.format("[redacted]")
    assert redact_text(template.format("[redacted]")) == template.format("[redacted]")


@pytest.mark.parametrize(
    "text",
    [
        *(prefix + SECRET for prefix in ["sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-", "AIza", "hf_"]),
        "AKIA" + "ZQ8X" * 4,
        f"eyJ{SECRET}.{SECRET}.{SECRET}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
        f"-----BEGIN PRIVATE KEY-----\n{SECRET}",
        f"redis://:p@{SECRET}@db",
        f"postgres://me:p#/{SECRET}@db",
        f"Authorization: Basic {SECRET}",
        f'password="a \\" {SECRET}"',
    ],
)
def test_secret_shapes(text):
    assert "zq8x" not in redact_text(f"see {text} now").lower()


@pytest.mark.parametrize(
    "text",
    [
        "Refund order A-17: 50 EUR",
        "max_tokens: 4096, author=Ann, token_count=3",
        "the bearer of bad news.",
        "risk-assessment-for-the-year",
        "https://a.test:8443/@ann?page=2 ann@a.test",
        "https://evil.test\\@good.test",
    ],
)
def test_ordinary_text_is_kept(text):
    assert redact_text(text) == text


@pytest.mark.parametrize("key", ["password", "X-Api-Key", "apiKey", "GITHUB_TOKEN", "auth", "userPin", "cvv"])
def test_secret_names_at_any_depth(key):
    value = {"a": [{key: {"x": 1}, "max_tokens": 5, "key": "k", "author": "Ann"}]}
    assert redact(value) == {"a": [value["a"][0] | {key: "[redacted]"}]}
    assert value["a"][0][key] == {"x": 1}


def test_secrets_that_a_neighbour_announces_and_inside_objects():
    @dataclasses.dataclass
    class Plain:
        password: str

    class Model(pydantic.BaseModel):
        token: str
        other: pydantic.SecretStr

    values = [["x", "--token", SECRET], ("X-Api-Key", SECRET), {"name": "API_KEY", "value": SECRET}]
    values += [Plain(SECRET), Model(token=SECRET, other=SECRET), {f"sk-{SECRET}": 1}]
    assert SECRET not in json.dumps(redact(values))


def test_the_copy_is_json():
    value = {1: b"abc", "1": Decimal("1.50"), "p": PurePosixPath("/a"), "n": float("nan"), "s": "\ud800"}
    assert redact(value) == {"1": "[3 bytes]", "1'": "1.50", "p": "/a", "n": "nan", "s": "?"}


@pytest.mark.parametrize("secret", [f"sk-{SECRET}", f"https://me:{SECRET * 40}@a.test", f"token={SECRET}"])
def test_a_cut_never_shows_part_of_a_secret(secret):
    for padding in range(960, 1000):
        assert "Zq" not in redact(" " * padding + secret + " and more")


def test_huge_values_are_cut_and_hide_no_other_argument():
    loop = []
    loop += [loop] * 1000
    args = {
        "text": "x" * 10_000_000,
        "rows": [["y" * 5000] * 1000] * 1000,
        "loop": loop,
        "to": "Ann",
        "n": 50,
    }
    copy = redact(args)
    assert copy["text"] == "x" * 1000 + "[cut: 9999000 more characters]"
    assert (copy["to"], copy["n"]) == ("Ann", 50)
    assert len(json.dumps(copy)) < 60_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    ["token", "://a:", "-----begin a-----", "eyJ", "--a-", "bearer ", 'token="\\', "sk-", "a=", " -u "],
)
def test_text_that_would_stall_a_backtracking_pattern(unit):
    assert SECRET not in redact_text(f"curl a@b {unit * (1_000_000 // len(unit))}\n sk-{SECRET}")
