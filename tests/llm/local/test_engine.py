"""Downloading and serving, on the real engine and hub client with a tiny model."""

import asyncio
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.llm.local.tiny_model import serving, source_files
from turnbuckle.exceptions import ModelContextWindowExceededError, UserError
from turnbuckle.llm.local import LocalModel
from turnbuckle.llm.local._engine import engine_for, stop_engines
from turnbuckle.llm.local._weights import DEFAULT, default_template
from turnbuckle.messages import MessageList, ModelRequest, PartDeltaEvent, UserPromptPart
from turnbuckle.models import ModelRequestParameters
from turnbuckle.testing import ScriptedAPI

pytestmark = pytest.mark.slow

PROGRAM = """
import asyncio, sys
from turnbuckle.llm.local import LocalModel
from turnbuckle.messages import MessageList, ModelRequest, UserPromptPart
from turnbuckle.models import ModelRequestParameters

def ask():
    messages = MessageList([ModelRequest([UserPromptPart("Hi")])])
    request = LocalModel(sys.argv[1]).request(messages, {"max_tokens": 4}, ModelRequestParameters())
    return asyncio.run(request).provider_name
"""


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    from turnbuckle.llm.local._convert import convert

    folder = tmp_path_factory.mktemp("tiny")
    for name, data in source_files().items():
        (folder / name).write_bytes(data)
    convert(folder, folder / "my model.gguf", default_template())
    yield str(folder / "my model.gguf")
    stop_engines()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving(source_files()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("TURNBUCKLE_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("TURNBUCKLE_LOCAL_THREADS", "1")
        yield hub


async def ask(name, prompt="Hi", emit=None):
    messages = MessageList([ModelRequest([UserPromptPart(prompt)])])
    return await LocalModel(name).request(messages, {"max_tokens": 4}, ModelRequestParameters(), emit)


def start(name="", then="print(ask())"):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", PROGRAM + then, name], text=True, process_group=0, **pipes)


def weights_under(folder):
    return sorted(
        file.name for file in folder.rglob("*") if file.suffix in (".gguf", ".safetensors", ".incomplete")
    )


async def test_models_of_one_name_share_an_engine_that_outlives_a_cancelled_wait(gguf):
    stop_engines()
    first = asyncio.create_task(ask(gguf))
    await asyncio.sleep(0)
    engine = engine_for(gguf)
    assert not engine.url.done()  # the loop is free while it loads
    first.cancel()
    events = []
    whole, streamed = await asyncio.gather(ask(gguf), ask(gguf, emit=events.append))
    assert engine_for(gguf) is engine
    assert (whole.provider_name, whole.model_name, whole.usage.output_tokens) == ("local", gguf, 4)
    assert len(streamed.text) == 4
    assert any(isinstance(event, PartDeltaEvent) for event in events)


async def test_an_engine_that_died_is_replaced(gguf):
    await ask(gguf)
    process = engine_for(gguf).process
    process.kill()
    process.wait()
    assert (await ask(gguf)).text


async def test_a_prompt_past_the_window_is_refused_not_cut(gguf):
    with pytest.raises(ModelContextWindowExceededError):
        await ask(gguf, "x" * 9000)


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, {"Origin": "https://example.com"}]
)
def test_other_users_and_web_pages_are_refused(gguf, headers):
    address = engine_for(gguf).url.result().removeprefix("http://")
    assert address.startswith("127.0.0.1:")

    def send(method, path):
        connection = HTTPConnection(address)
        connection.request(method, path, headers=headers)
        with connection.getresponse() as response:
            connection.close()
            assert not response.headers["Access-Control-Allow-Origin"]
            return response.status

    assert {send("POST", path) for path in ("/v1/chat/completions", "/completion", "/v1/messages")} == {401}
    assert {send("GET", path) for path in ("/v1/models", "/props", "/slots")} == {401}
    send("OPTIONS", "/v1/chat/completions")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_key_is_in_no_argument_or_variable(gguf):
    engine = engine_for(gguf)
    engine.url.result()
    visible = "".join(
        Path(f"/proc/{engine.process.pid}/{part}").read_text() for part in ("cmdline", "environ")
    )
    assert "_serve" in visible
    assert engine.key not in visible + str(os.environ)


def test_a_proxy_gets_nothing_and_the_engine_says_nothing(gguf, monkeypatch):
    with ScriptedAPI() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        program = start(gguf)
        assert (*program.communicate(), program.returncode) == ("local\n", "", 0)
    assert proxy.requests == []


def test_ctrl_c_reaches_the_program_and_spares_the_engine(gguf):
    then = """
from turnbuckle.llm.local._engine import engine_for
ask()
engine = engine_for(sys.argv[1])
try:
    print("ready", flush=True)
    sys.stdin.readline()
except KeyboardInterrupt:
    print(ask(), engine_for(sys.argv[1]) is engine)
"""
    with start(gguf, then) as program:
        assert program.stdout.readline() == "ready\n"
        os.killpg(program.pid, signal.SIGINT)
        assert program.stdout.read() == "local True\n"


@pytest.mark.parametrize(
    ("keep", "message"), [(0, "is not a GGUF file"), (20_000, "could not load.*corrupt")]
)
async def test_a_damaged_file_is_named_and_can_be_replaced(gguf, tmp_path, keep, message):
    whole, path = Path(gguf).read_bytes(), tmp_path / "damaged.gguf"
    path.write_bytes(whole[:keep])
    with pytest.raises(UserError, match=message):
        await ask(str(path))
    path.write_bytes(whole)
    assert (await ask(str(path))).text


def test_two_processes_download_the_default_once_and_a_third_needs_no_hub(hub, tmp_path):
    hub.flowing.clear()
    first = start()
    hub.stalled.wait()
    second = start()
    assert second.stderr.readline() == f"Waiting for another process to download {DEFAULT}.\n"
    hub.flowing.set()
    (out, progress), (other_out, _) = first.communicate(), second.communicate()
    assert out == other_out == "local\n"
    assert f"Downloading {DEFAULT} once" in progress
    assert hub.downloads.count("model.safetensors") == 1
    assert weights_under(tmp_path) == ["SmolLM2-1.7B-Instruct-Q4_0.gguf"]
    hub.files = {}
    assert start().communicate() == ("local\n", "")


def test_a_terminal_is_shown_progress():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command, shown = [sys.executable, "-c", PROGRAM + "ask()", ""], b""
    with subprocess.Popen(command, stderr=terminal), os.fdopen(screen, "rb", buffering=0) as output:
        os.close(terminal)
        with suppress(OSError):  # how Linux reports that the terminal has closed
            while data := output.read(4096):
                shown += data
    assert re.search(rb"model.safetensors: +\d+%", shown)
    assert b"Converting" in shown


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_leaves_no_process_and_is_finished_later(hub, tmp_path, interruption):
    hub.flowing.clear()
    program = start()
    hub.stalled.wait()
    os.killpg(program.pid, interruption)
    assert program.communicate()[0] == ""  # returns only once the engine, which shares stderr, has ended
    hub.flowing.set()
    assert start().communicate()[0] == "local\n"
    assert weights_under(tmp_path) == ["SmolLM2-1.7B-Instruct-Q4_0.gguf"]


def test_a_conversion_that_stopped_is_redone_without_a_second_download(hub, tmp_path):
    weights = hub.files["model.safetensors"]
    tokenizer, hub.files["tokenizer.json"] = hub.files["tokenizer.json"], b"{}"
    assert "Could not get the model" in start().communicate()[1]
    (scratch,) = tmp_path.glob("cache/models/*.partial")
    (scratch / "SmolLM2-1.7B-Instruct-Q4_0.gguf").write_bytes(b"GGUF" + weights[:99])
    (scratch / "tokenizer.json").unlink()
    hub.files["tokenizer.json"] = tokenizer
    assert start().communicate()[0] == "local\n"
    assert hub.downloads.count("model.safetensors") == 1


async def test_a_repository_gives_only_the_chosen_file(hub, gguf):
    hub.files = {"tiny-Q4_K_M.gguf": b"unused", "small/tiny-Q4_0.gguf": Path(gguf).read_bytes()}
    assert (await ask("someone/tiny-GGUF:q4_0")).text
    assert hub.downloads == ["small/tiny-Q4_0.gguf"]


async def test_a_failed_download_names_the_model(hub):
    hub.files = {}
    with pytest.raises(UserError, match=f"Could not get the model {DEFAULT}: "):
        await ask("")


async def test_the_default_model_stops_a_runaway_answer_unless_told_otherwise():
    messages, model = MessageList([ModelRequest([UserPromptPart("Hi")])]), LocalModel()
    try:
        for settings, length in [({}, 1024), ({"max_tokens": 1100}, 1100)]:
            response = await model.request(messages, settings, ModelRequestParameters())
            assert (response.finish_reason, response.usage.output_tokens) == ("length", length)
    finally:
        stop_engines()
