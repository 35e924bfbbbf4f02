"""Images, audio and files: on the wire, in a stored session, and where they cannot go."""

import json
import subprocess
import sys

import pytest

from turnbuckle import Agent, BinaryContent, CapabilityValidationError, ImageUrl, ToolReturn, UserError
from turnbuckle.exceptions import ModelHTTPError, TurnbuckleWarning
from turnbuckle.store import open_store
from turnbuckle.testing import Call, Error

CHAT, RESPONSES, ANTHROPIC, GEMINI = MODELS = (
    "openai-chat:gpt-4o",
    "openai-responses:gpt-4o",
    "anthropic:claude-sonnet-4-5",
    "google:gemini-2.5-flash",
)
IMAGE = BinaryContent(b"\x89PNG" + bytes(range(256)), "image/png")
AUDIO = BinaryContent(b"RIFF" + bytes(range(256)), "audio/wav")
PDF = BinaryContent(b"%PDF" + bytes(range(256)), "application/pdf", "bill.pdf")


def source(kind, file):
    return {"type": kind, "source": {"type": "base64", "media_type": file.media_type, "data": file.base64}}


BLOCKS = [
    (CHAT, IMAGE, {"type": "image_url", "image_url": {"url": IMAGE.data_uri}}),
    (CHAT, AUDIO, {"type": "input_audio", "input_audio": {"data": AUDIO.base64, "format": "wav"}}),
    (CHAT, PDF, {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF.data_uri}}),
    (RESPONSES, IMAGE, {"type": "input_image", "image_url": IMAGE.data_uri}),
    (RESPONSES, PDF, {"type": "input_file", "filename": "bill.pdf", "file_data": PDF.data_uri}),
    (ANTHROPIC, IMAGE, source("image", IMAGE)),
    (ANTHROPIC, PDF, source("document", PDF)),
    *((GEMINI, f, {"inlineData": {"mimeType": f.media_type, "data": f.base64}}) for f in (IMAGE, AUDIO, PDF)),
]


def count(block, value):
    """How many objects in `value` have all of `block`'s fields."""
    if isinstance(value, dict):
        return (value.items() >= block.items()) + count(block, list(value.values()))
    return sum(count(block, item) for item in value) if isinstance(value, list) else 0


def returning(result):
    def fetch():
        return result

    return fetch


@pytest.mark.parametrize(
    ("model", "file", "block"), BLOCKS, ids=[f"{m}-{f.media_type}" for m, f, _ in BLOCKS]
)
async def test_a_file_in_a_prompt_and_in_a_result_reaches_the_wire(api, model, file, block):
    api.add(Call("fetch", {}), "Seen.")
    await Agent(model, tools=[returning(ToolReturn("Here.", content=[file]))]).run(["Compare", file])
    assert [count(block, request.body) for request in api.requests] == [1, 2]
    assert "Here." in api.requests[1].tool_results[0]


@pytest.mark.parametrize("model", MODELS)
async def test_a_text_file_goes_as_text_and_an_address_as_it_is(api, model, tmp_path):
    (path := tmp_path / "stock.csv").write_text("crate,größe\noak,3", encoding="utf-8-sig")
    api.add("Seen.")
    await Agent(model).run([BinaryContent.from_path(path), ImageUrl(f"{api.url}/oak.png")])
    assert "File stock.csv:\ncrate,größe\noak,3" in api.requests[0].user_texts[0]
    assert f"{api.url}/oak.png" in json.dumps(api.requests[0].body)


@pytest.mark.slow
def test_files_survive_a_sqlite_session_into_another_process_and_format(api, tmp_path):
    store = f"sqlite:///{tmp_path}/agent.db"
    api.add(Call("fetch", {}), "Seen.", "Still there.")
    Agent(CHAT, tools=[returning([PDF, "note"])], store=store).run_sync(
        ["Look", IMAGE, AUDIO], session_id="s"
    )
    program = (
        f"import turnbuckle; turnbuckle.Agent({GEMINI!r}, store={store!r}).run_sync('And?', session_id='s')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert [count(block, api.requests[2].body) for model, _, block in BLOCKS if model == GEMINI] == [1, 1, 1]


@pytest.mark.parametrize("model", [RESPONSES, ANTHROPIC])
async def test_a_kind_that_a_format_lacks_is_refused_in_a_prompt_and_noted_in_a_result(api, model):
    agent = Agent(model, tools=[returning(AUDIO)])
    with pytest.raises(UserError, match="audio/wav"):
        await agent.run(["Listen", AUDIO])
    assert api.requests == []
    api.add(Call("fetch", {}), "I cannot hear it.")
    with pytest.warns(TurnbuckleWarning, match="audio/wav"):
        await agent.run("Fetch it")
    assert "cannot read" in json.dumps(api.requests[1].body)


async def test_a_runtime_without_the_feature_refuses_before_anything_is_sent_or_stored(api):
    store = open_store("memory")
    with pytest.raises(CapabilityValidationError, match="multi_modal"):
        await Agent(CHAT, runtime="plugin-harness", store=store).run(["Look", IMAGE], session_id="s")
    assert (api.requests, await store.entries("s")) == ([], [])
    await Agent("test", store=store).run(["Look", IMAGE], session_id="s")
    with pytest.raises(CapabilityValidationError, match="a file in the conversation"):
        await Agent(CHAT, runtime="plugin-harness", store=store).run("And?", session_id="s")


async def test_on_such_a_runtime_the_model_is_told_of_a_returned_file_and_the_session_goes_on(api):
    result = ToolReturn("Two files.", content=[IMAGE, BinaryContent(b"oak,3", "text/csv")])
    api.add(Call("fetch", {}), "I cannot see it.", "Fine.")
    agent = Agent(CHAT, runtime="plugin-harness", tools=[returning(result)])
    await agent.achat("Fetch")
    (told,) = api.requests[1].tool_results
    assert all(text in told for text in ("Two files.", "image/png, but this runtime cannot show", "oak,3"))
    assert IMAGE.base64 not in json.dumps(api.requests[1].body)
    assert await agent.achat("Never mind") == "Fine."


@pytest.mark.parametrize(
    ("file", "error"), [(AUDIO, UserError), (IMAGE, ModelHTTPError)], ids=["us", "the API"]
)
async def test_a_prompt_that_is_refused_for_its_file_does_not_reach_the_model_later(
    api, tmp_path, file, error
):
    api.add(
        lambda request: Error(400, "Could not process image") if IMAGE.base64 in str(request.body) else "ok"
    )
    api.add("ok", "ok")
    store = open_store(tmp_path / "agent.db")
    agent = Agent(ANTHROPIC, store=store)
    with pytest.raises(error):
        await agent.run(["Pay this bill.", file], session_id="s")
    for _ in range(2):
        result = await agent.run("Hello.", session_id="s")
    assert "bill" not in str(api.requests[-1].body)
    assert len(result.all_messages()) == (await store.sessions())[0].message_count == 4
    await store.close()


async def test_a_prompt_that_one_model_cannot_take_can_be_resumed_on_another(api):
    api.add("A bell.")
    agent = Agent(ANTHROPIC)
    with pytest.raises(UserError):
        await agent.run(["What is this?", AUDIO], session_id="s")
    assert (await agent.resume("s", model=GEMINI)).output == "A bell."
    assert AUDIO.base64 in str(api.requests[-1].body)
