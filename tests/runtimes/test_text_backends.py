"""A `CliBackendProtocol` as `runtime=`."""

import asyncio
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from turnbuckle import Agent, CapabilityValidationError, RuntimeCapabilityMatrix, tool
from turnbuckle.exceptions import RuntimeFailedError
from turnbuckle.runtime import CliBackendProtocol

STREAMS = RuntimeCapabilityMatrix(basic_chat=True, streaming_deltas=True)


class Async:
    async def execute(self, prompt, *, system_prompt=None):
        return {"content": f"{system_prompt}\n\n{prompt}"}


class Sync:
    def execute(self, prompt, **kwargs):
        assert threading.current_thread() is not threading.main_thread()
        return SimpleNamespace(content=f"{kwargs['system_prompt']}\n\n{prompt}", error=None)


class Bare:
    def execute(self, prompt):
        return prompt


@pytest.mark.parametrize("backend", [Async(), Sync(), Bare()])
async def test_it_gets_the_instructions_and_the_history(backend):
    assert isinstance(backend, CliBackendProtocol)
    agent = Agent(instructions="Be brief.", runtime=backend)
    first = await agent.run("hi")
    assert (first.output, first.runtime) == ("Be brief.\n\nhi", type(backend).__name__)
    assert (
        '{"role":"user","text":"hi"}'
        in (await agent.run("more", message_history=first.all_messages())).output
    )


async def test_without_capabilities_it_cannot_stream_and_it_never_has_tools():
    with pytest.raises(CapabilityValidationError, match="streaming_deltas"):
        await Agent(runtime=Async()).run_stream("hi").__aenter__()
    boasting = SimpleNamespace(
        execute=str, capabilities=lambda: RuntimeCapabilityMatrix(simple_tools=True, tool_loop=True)
    )
    for backend in (Async(), boasting):
        with pytest.raises(CapabilityValidationError, match="its tools"):
            Agent(runtime=backend, tools=[tool(lambda: "noon", name="clock")])


def test_a_typed_output_is_asked_for_in_the_prompt():
    @dataclass
    class City:
        name: str

    backend = SimpleNamespace(execute=lambda prompt: '{"name": "Oslo"}' if '"name"' in prompt else "?")
    assert Agent(runtime=backend, output_type=City).run_sync("Where?").output == City("Oslo")


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_delta_is_heard_before_the_backend_makes_the_next(is_async):
    heard = threading.Event()

    def stream(prompt, **kwargs):
        yield {"type": "thinking", "content": "hm"}
        yield "one"
        yield {"type": "text", "content": " two" if heard.wait(30) else " too late"}

    async def astream(prompt, **kwargs):
        yield SimpleNamespace(type="text", content="one")
        yield " two" if await asyncio.to_thread(heard.wait, 30) else " too late"

    backend = SimpleNamespace(
        execute=lambda prompt: "whole", stream=astream if is_async else stream, capabilities=lambda: STREAMS
    )
    agent, deltas = Agent(runtime=backend), []
    async with agent.run_stream("hi") as run:
        async for delta in run.stream_text(delta=True):
            deltas.append(delta)
            heard.set()
        assert (deltas, await run.get_output()) == (["one", " two"], "one two")
    assert (await agent.run("hi")).output == "whole"


@pytest.mark.parametrize(
    ("execute", "says"),
    [
        (lambda prompt: {"content": "", "error": "no login"}, "no login"),
        (lambda prompt: 3, "returned int"),
        (lambda prompt: int("--key=secret"), r"failed with ValueError\.$"),
    ],
)
def test_a_failure_is_a_typed_error(execute, says):
    with pytest.raises(RuntimeFailedError, match=says):
        Agent(runtime=SimpleNamespace(execute=execute)).run_sync("hi")


async def test_an_error_in_a_stream_fails_the_turn():
    pieces = ["half", {"type": "error", "content": "quota"}]
    backend = SimpleNamespace(execute=str, stream=lambda prompt: pieces, capabilities=lambda: STREAMS)
    with pytest.raises(RuntimeFailedError, match="quota"):
        async with Agent(runtime=backend).run_stream("hi") as run:
            await run.get_output()
