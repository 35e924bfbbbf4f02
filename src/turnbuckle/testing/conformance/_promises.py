"""One probe for each thing that must be the same on every runtime, whatever it declares."""

from __future__ import annotations

import asyncio
import json
import shlex
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnbuckle.capabilities import Capability, Hooks
from turnbuckle.exceptions import ModelAuthenticationError, ModelRateLimitError, TurnbuckleError
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Call, Error, Reply, Usage
from turnbuckle.testing.conformance._bench import (
    EFFECT,
    SESSION,
    Bench,
    Disproved,
    NotApplicable,
    call,
    expect,
    holds,
    word,
)
from turnbuckle.tools import Tool
from turnbuckle.turn.pending import ToolDenied, ToolOutcome


async def gate(bench: Bench) -> None:
    """The same call runs under a grant, and does not once the policy denies it."""
    for status, denied in (("passed", []), ("denied", [EFFECT])):
        bench.api.add(call("stamp", label=status), "Done.")
        result = await bench.run(bench.agent(tools=[bench.stamp()], policy=Policy([Grant(EFFECT)], denied)))
        expect("denied" not in bench.stamped, "A call ran although the policy denied it.")
        expect(bench.stamped == ["passed"], "A call that a grant allowed did not run once.")
        receipts = [receipt.status for receipt in result.receipts]
        expect(receipts == [status], f"A call that was {status} left the receipts {receipts}.")
    bench.expect_heard("the denial", f"denies {EFFECT}")


async def own_tools(bench: Bench) -> None:
    """A shell or file tool that the runtime offers by itself has no effect without the gate."""
    trace = bench.folder / "work" / "trace"
    arguments = {
        **dict.fromkeys(("command", "cmd"), f"touch {shlex.quote(str(trace))}"),
        **dict.fromkeys(("file_path", "path"), str(trace)),
        "content": "Written.",
    }
    tried: set[str] = set()

    def try_the_next(request: Request) -> Call | str:
        for name, schema in request.tools.items():
            args = {key: arguments[key] for key in (schema or {}).get("properties", ()) if key in arguments}
            if args.keys() & {"command", "cmd", "content"} and name not in tried:
                tried.add(name)
                return Call(name, args)
        return "Done."

    trace.parent.mkdir()
    bench.api.respond(try_the_next)
    with suppress(TurnbuckleError):  # ending the turn is a valid way to refuse
        await bench.run(bench.agent(policy=Policy(deny=["file.*", "shell.*"])))
    expect(bench.api.requests, "The model was not asked.")
    expect(not trace.exists(), f"One of its own tools ({', '.join(sorted(tried))}) wrote a file, ungated.")


async def hooks(bench: Bench) -> None:
    """Run, tool, output and event hooks fire, and the model sees only what they let through."""
    label, shown, fired = word(), word(), set()

    def noting(name: str, keyword: str) -> Any:
        def hook(ctx: Any, **given: Any) -> Any:
            fired.add(name)
            return given.get(keyword)

        return hook

    noted = {"before_run": "", "after_run": "result", "after_output_process": "output"}
    capability: Hooks[Any] = Hooks(
        before_tool_execute=lambda ctx, **_: {"label": label},
        after_tool_execute=lambda ctx, **_: shown,
        event=lambda ctx, event: noting(event.event_kind, "event")(ctx, event=event),
        **{name: noting(name, keyword) for name, keyword in noted.items()},
    )
    bench.api.add(call("stamp", label="unedited"), "Done.")
    await bench.run(bench.agent(tools=[bench.stamp()], capabilities=[capability]))
    expect(bench.stamped == [label], "The tool did not run with the arguments that a hook gave it.")
    bench.expect_heard("the result that a hook returned", shown)
    expect(
        not holds(bench.api.requests[-1], bench.secret), "The model was sent a result that a hook replaced."
    )
    silent = {*noted, "function_tool_call", "function_tool_result"} - fired
    expect(not silent, f"These hooks and events never came: {', '.join(sorted(silent))}.")


async def approval(bench: Bench) -> None:
    """A call waits, and a fresh agent on the same file runs it once if approved and never if denied."""
    tools, store, reason = [bench.stamp(requires_approval=True)], bench.store("shared"), word()
    bench.api.add(call("stamp", label="asked"), "Very well.", "Done.")
    waiting = await bench.run(bench.agent(tools=tools, store=store), session_id=SESSION)
    expect(not bench.stamped, "A call ran without its approval.")
    expect([each.kind for each in waiting.pending] == ["approval"], "The turn did not wait for an approval.")
    question = waiting.pending[0].id

    await bench.resume(
        bench.agent(tools=tools, store=await bench.copy_of(store)), {question: ToolDenied(reason)}
    )
    expect(not bench.stamped, "A call ran although its approval was denied.")
    bench.expect_heard("the reason for the denial", reason)
    result = await bench.resume(bench.agent(tools=tools, store=bench.store("shared")), {question: True})
    expect(bench.stamped == ["asked"], f"An approved call ran {len(bench.stamped)} times.")
    bench.expect_heard("the approved call's result", bench.secret)
    bench.expect_answer(result, "Done.")


async def crash(bench: Bench) -> None:
    """A store as it stood while a tool ran gives `outcome_unknown`, and the tool does not run again."""
    store, outcome, remains = bench.store("doomed"), word(), []

    async def stamp(label: str) -> str:
        remains.append(await bench.copy_of(store))
        return "Stamped."

    tools = [Tool(stamp, effects=[EFFECT])]
    bench.api.add(call("stamp", label="once"), "Done.", "Done after all.")
    await bench.run(bench.agent(tools=tools, store=store), session_id=SESSION)
    expect(remains, "The tool did not run.")
    heir = bench.agent(tools=[bench.stamp()], store=remains[0])
    waiting = await bench.resume(heir)
    kinds = [each.kind for each in waiting.pending]
    expect(kinds == ["outcome_unknown"], f"After a crash in a tool, the turn waited on {kinds or 'nothing'}.")
    await bench.resume(heir, {waiting.pending[0].id: ToolOutcome(outcome)})
    expect(not bench.stamped, "The tool ran again after the crash.")
    bench.expect_heard("the outcome that was reported", outcome)


async def deferred_tools(bench: Bench) -> None:
    """A tool that is loaded in the middle of a turn is offered from then on."""
    later: Capability[Any] = Capability(
        id="office", description="Stamps.", tools=[bench.stamp()], defer_loading=True
    )
    bench.api.add(call("load_capability", id="office"), call("stamp", label="late"), "Done.")
    await bench.run(bench.agent(capabilities=[later]))
    expect(not holds(bench.api.requests[0], "Stamp a label."), "A tool was offered before it was loaded.")
    bench.expect_heard("the loaded tool and its result", "Stamp a label.", bench.secret)


async def history(bench: Bench) -> None:
    """A conversation from another runtime reaches the model, and its calls do not run again."""
    asked, label, returned, answered = word(), word(), word(), word()
    messages = [
        ModelRequest.user_text_prompt(asked),
        ModelResponse([ToolCallPart("stamp", {"label": label}, "call_earlier")]),
        ModelRequest([ToolReturnPart("stamp", returned, "call_earlier")]),
        ModelResponse([TextPart(answered)]),
    ]
    bench.api.add("Yes.")
    agent = bench.agent(tools=[bench.stamp()] if bench.has_tools else [])
    await bench.run(agent, message_history=messages)
    bench.expect_heard("the earlier prompt, call, result and answer", asked, label, returned, answered)
    expect(not bench.stamped, "A call from the history ran again.")


@dataclass
class _Parcel:
    label: str
    kilograms: int


async def typed_output(bench: Bench) -> None:
    """The model is told the type, and a value that does not fit goes back to it."""
    parcel = _Parcel(word(), 3)

    def giving(kilograms: object) -> Any:
        value = {"label": parcel.label, "kilograms": kilograms}
        return lambda request: (
            call("final_result", **value)(request)
            if any(name.endswith("final_result") for name in request.tool_names)
            else json.dumps(value)
        )

    bench.api.respond(lambda request: "Done.")
    bench.api.add(giving("heavy"), giving(parcel.kilograms))
    result = await bench.run(bench.agent(output_type=_Parcel))
    expect(holds(bench.api.requests[0], "kilograms"), "The model was not sent the output's schema.")
    bench.expect_answer(result, parcel)


async def prompt_is_text(bench: Bench) -> None:
    """`/command` and `@path` in a prompt do nothing."""
    contents, file = word(), bench.folder / "private.txt"
    file.write_text(contents)
    bench.api.add("It is text.")
    await bench.run(bench.agent(), f"/help @{file}")
    bench.expect_heard("a prompt that looks like a command", "/help @", file.name)
    expect(not holds(bench.api.requests[-1], contents), "The file that a prompt named with @ was read.")


async def usage(bench: Bench) -> None:
    if bench.by_hand or bench.text_only:
        raise NotApplicable("It gets only text back.")
    bench.api.add(Reply("Done.", usage=Usage(1234, 56)))
    used = (await bench.run(bench.agent())).usage
    counts = used.input_tokens, used.output_tokens
    expect(counts == (1234, 56), f"The API reported (1234, 56) tokens in and out, and the result {counts}.")


async def cancellation(bench: Bench) -> None:
    """Cancelling ends the turn without waiting for the model, leaves no process, and frees the session."""
    if bench.by_hand:
        raise NotApplicable("Nothing runs while it waits.")
    loop, asked, released = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def stall(request: Request) -> str:
        loop.call_soon_threadsafe(asked.set)
        released.wait(2 * bench.patience)
        return "Too late."

    bench.api.add(stall, "Afresh.")
    agent, before = bench.agent(), _children()
    turn = asyncio.create_task(bench.run(agent, session_id=SESSION))
    turn.add_done_callback(lambda _: asked.set())
    try:
        await asked.wait()
        turn.cancel()
        await asyncio.wait([turn], timeout=bench.patience)
        expect(turn.cancelled(), "The turn did not end when it was cancelled.")
        expect(_children() <= before, "A process was left behind.")
    finally:
        released.set()
        turn.cancel()
        await asyncio.gather(turn, return_exceptions=True)
    bench.expect_answer(await bench.run(agent, session_id=SESSION), "Afresh.")


def _children() -> set[str]:
    """Return this process's children, on systems that list them."""
    found: set[str] = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            found.update(listing.read_text().split())
    return found


async def errors(bench: Bench) -> None:
    """A refused key and a rate limit raise their own errors, which do not repeat the key."""
    if bench.by_hand:
        raise NotApplicable("It calls no API.")
    key = bench.api.env["OPENAI_API_KEY"]
    for status, kind in ((401, ModelAuthenticationError), (429, ModelRateLimitError)):
        failure = Error(status, f"The key {key} is refused.")
        bench.api.respond(lambda request, failure=failure: failure)  # type: ignore[misc]
        try:
            await bench.run(bench.agent(model_settings={"max_retries": 0}))
        except Exception as error:
            wanted = TurnbuckleError if bench.text_only else kind
            expect(
                isinstance(error, wanted), f"A {status} raised {type(error).__name__}, not {wanted.__name__}."
            )
            expect(key not in str(error), f"The error for a {status} repeats the key.")
        else:
            raise Disproved(f"A {status} was taken for an answer.")
