"""What a name after `local:` means, and what is said when it cannot be used."""

import sys

import pytest

from turnbuckle._cache import cache_dir
from turnbuckle.exceptions import MissingExtraError, UserError
from turnbuckle.llm.local import LocalModel
from turnbuckle.llm.local._weights import choose_files, locate
from turnbuckle.messages import MessageList
from turnbuckle.models import ModelRequestParameters

SHARDS = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
FILES = [
    "README.md",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-F16.gguf",
    "mmproj-F16.gguf",
    *SHARDS,
]


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q8_0", ["m-Q8_0.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("m-UD-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
        ("BF16", SHARDS),
        (SHARDS[0], SHARDS),
    ],
)
def test_a_choice_picks_one_model_from_a_repository(choice, chosen):
    assert choose_files("o/r", FILES, choice) == chosen


def test_weights_that_are_there_both_whole_and_split_are_fetched_once():
    shards = ["m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf"]
    assert choose_files("o/r", [*shards, "m-q4_k_m.gguf"], None) == ["m-q4_k_m.gguf"]
    assert choose_files("o/r", [*shards, "m-q4_k_m.gguf"], shards[0]) == shards


def test_a_repositorys_only_model_needs_no_choice():
    assert choose_files("o/r", ["README.md", "m-F16.gguf"], None) == ["m-F16.gguf"]


@pytest.mark.parametrize(
    ("files", "choice", "message"),
    [
        (FILES, "Q4", "no file for 'Q4'.*m-Q8_0.gguf"),
        (["a.gguf", "b.gguf"], None, "several models.*a.gguf, b.gguf"),
        (["model.safetensors"], None, "no .gguf file"),
    ],
)
def test_no_guess_is_made_between_files(files, choice, message):
    with pytest.raises(UserError, match=message):
        choose_files("o/r", files, choice)


@pytest.mark.parametrize(
    "name", ["gone.gguf", "models/gone.gguf", "a/b/gone.gguf", "/no/such/file", "qwen3", "../x"]
)
def test_a_mistyped_path_is_not_taken_for_a_repository(name, tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="There is no model file"):
        locate(name)


@pytest.mark.parametrize(
    ("platform", "variables", "folder"),
    [
        ("linux", {}, "/home/u/.cache/turnbuckle"),
        ("linux", {"XDG_CACHE_HOME": "/fast"}, "/fast/turnbuckle"),
        ("darwin", {}, "/home/u/Library/Caches/turnbuckle"),
        ("win32", {"LOCALAPPDATA": "/appdata"}, "/appdata/turnbuckle"),
        ("linux", {"TURNBUCKLE_CACHE_DIR": "~/big", "XDG_CACHE_HOME": "/fast"}, "/home/u/big"),
    ],
)
def test_the_cache_is_in_the_platforms_usual_place(platform, variables, folder, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    for name, value in {"HOME": "/home/u", **variables}.items():
        monkeypatch.setenv(name, value)
    assert str(cache_dir()) == folder


async def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtraError, match=r"pip install '/path/to/turnbuckle\[local\]'"):
        await LocalModel("any.gguf").request(MessageList(), {}, ModelRequestParameters())


@pytest.mark.parametrize("value", ["0", "two", "-1"])
async def test_a_bad_setting_is_named(value, monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_LOCAL_THREADS", value)
    with pytest.raises(UserError, match="TURNBUCKLE_LOCAL_THREADS must be a whole number"):
        await LocalModel("any.gguf").request(MessageList(), {}, ModelRequestParameters())
