"""One probe for each feature, under the feature's name."""

from __future__ import annotations

import asyncio
import sys
import threading
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnbuckle import capabilities
from turnbuckle.messages import BinaryContent, ModelRequest, ModelResponse, TextPart
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Reply
from turnbuckle.testing.conformance._bench import SESSION, Bench, call, expect, holds, word

_ONE_PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


async def basic_chat(bench: Bench) -> None:
    rule, prompt, answer = word(), word(), word()
    bench.api.add(answer)
    result = await bench.run(bench.agent(instructions=rule), prompt)
    bench.expect_heard("the instructions and the prompt", rule, prompt)
    bench.expect_answer(result, answer)


async def simple_tools(bench: Bench) -> None:
    label = word()
    bench.api.add(call("stamp", label=label), "Done.")
    await bench.run(bench.agent(tools=[bench.stamp()]))
    expect(holds(bench.api.requests[0], "Stamp a label."), "The model was not offered the tool.")
    expect(bench.stamped == [label], f"One call ran the tool {len(bench.stamped)} times.")
    bench.expect_heard("the tool's result", bench.secret)


async def tool_loop(bench: Bench) -> None:
    labels, answer = [word(), word(), word()], word()
    bench.api.add(*(call("stamp", label=label) for label in labels), answer)
    result = await bench.run(bench.agent(tools=[bench.stamp()]))
    expect(bench.stamped == labels, f"Three calls in a row ran the tool {len(bench.stamped)} times.")
    bench.expect_heard("every result", *(f"stamped {label}" for label in labels))
    bench.expect_answer(result, answer)


async def streaming_deltas(bench: Bench) -> None:
    heard, in_time, deltas = threading.Event(), [], []

    def pieces() -> Iterator[str]:
        yield from ("One ", "two ", "three ")
        in_time.append(heard.wait(bench.patience))
        yield "four."

    bench.api.add(Reply(pieces()))
    async with bench.agent().run_stream("Count.") as run:
        async for delta in run.stream_text(delta=True):
            deltas.append(delta)
            heard.set()
    expect(in_time == [True], "No delta was heard until the model had finished.")
    expect("".join(deltas) == "One two three four.", f"The deltas were {deltas!r:.200}.")


async def native_hooks(bench: Bench) -> None:
    sent, answer, nodes = word(), word(), []

    def before_request(ctx: Any, request: Any) -> Any:
        request.messages = [ModelRequest.user_text_prompt(sent)]
        return request

    def after_request(ctx: Any, *, request_context: Any, response: ModelResponse) -> ModelResponse:
        return replace(response, parts=[TextPart(answer)])

    def before_node(ctx: Any, *, node: Any) -> Any:
        nodes.append(type(node).__name__)
        return node

    hooks: Any = capabilities.Hooks(
        before_model_request=before_request, after_model_request=after_request, before_node_run=before_node
    )
    bench.api.add("To be replaced.")
    result = await bench.run(bench.agent(capabilities=[hooks]))
    bench.expect_heard("what a before_model_request hook wrote", sent)
    expect(result.output == answer, "What an after_model_request hook returned was not used.")
    expect({"ModelRequestNode", "CallToolsNode"} <= {*nodes}, f"The node hooks saw only {nodes}.")


async def multi_modal(bench: Bench) -> None:
    bench.api.add("A red dot.")
    await bench.run(bench.agent(), ["What is this?", BinaryContent(_ONE_PIXEL, "image/png")])
    bench.expect_heard("the image", b64encode(_ONE_PIXEL).decode())


async def async_execution(bench: Bench) -> None:
    prompts, both_asked = (word(), word()), threading.Barrier(2)

    def answer(request: Request) -> str:
        try:
            both_asked.wait(bench.patience)
        except threading.BrokenBarrierError:
            return "alone"
        return " ".join(prompt for prompt in prompts if holds(request, prompt))

    bench.api.respond(answer)
    agent = bench.agent()
    async with asyncio.TaskGroup() as group:
        turns = [group.create_task(bench.run(agent, prompt)) for prompt in prompts]
    outputs = tuple(turn.result().output for turn in turns)
    expect("alone" not in outputs, "Two turns did not run at the same time.")
    expect(outputs == prompts, "Two turns at the same time were mixed up.")


async def session_persistence(bench: Bench) -> None:
    prompt, answer = word(), word()
    bench.api.add(answer, "Yes.")
    for text in (prompt, "Do you remember?"):
        await bench.run(bench.agent(store=bench.store("shared")), text, session_id=SESSION)
    bench.expect_heard("the turn that another agent had stored", prompt, answer)


async def mcp_tools(bench: Bench) -> None:
    text, server = word(), str(Path(__file__).with_name("_mcp_server.py"))
    mcp: Any = capabilities.MCP(command=sys.executable, args=["-P", server])
    bench.api.add(call("reverse", text=text), "Done.")
    await bench.run(bench.agent(capabilities=[mcp]))
    bench.expect_heard("the MCP tool's result", text[::-1])


async def code_execution(bench: Bench) -> None:
    text = word()
    bench.api.add(call("run_code", code=f"print({text!r}.upper())"), "Done.")
    await bench.run(bench.agent(capabilities=[capabilities.CodeExecution()]))
    bench.expect_heard("what the code printed", text.upper())


async def memory_management(bench: Bench) -> None:
    fact, store = word(), bench.store("notes")
    await store.remember("default", f"The door code is {fact}")
    bench.api.add(call("search_memory", query="door code"), "Done.")
    policy = Policy([Grant("memory.read")])
    await bench.run(bench.agent(capabilities=[capabilities.Memory()], policy=policy, store=store))
    bench.expect_heard("the note that it searched for", fact)


async def context_compaction(bench: Bench) -> None:
    old, summary, prompt = word(), word(), word()
    history: list[ModelRequest | ModelResponse] = []
    for text in (old, *["More."] * 30):
        history += [
            ModelRequest.user_text_prompt(text + " and so on" * 100),
            ModelResponse([TextPart("I see.")]),
        ]
    bench.api.respond(lambda request: "Done." if holds(request, prompt) else summary)
    compaction: Any = capabilities.Compaction(context_window=4000)
    await bench.run(bench.agent(capabilities=[compaction]), prompt, message_history=history)
    bench.expect_heard("the summary and the prompt", summary, prompt)
    expect(not holds(bench.api.requests[-1], old), "The model was still sent the oldest message.")
