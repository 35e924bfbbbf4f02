"""Guards the design with counts, not clocks."""

import gc
import json
import os
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest

import turnbuckle
from turnbuckle import Agent, ModelResponse, ToolCallPart, UsageLimits, tool
from turnbuckle.models.function import FunctionModel
from turnbuckle.testing import Call

SOURCE = str(Path(turnbuckle.__file__).parent)

MODELS = {
    "openai-chat:gpt-4o-mini": 1000,
    "openai-responses:gpt-4o-mini": 100,
    "anthropic:claude-haiku-4-5": 100,
    "google:gemini-2.5-flash": 100,
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "steps"), MODELS.items())
async def test_a_late_step_makes_the_same_calls_as_an_early_one(api, model, steps):
    """Every call of Turnbuckle's own functions and of msgspec, so each encode and each validation."""
    counted, taken = {10: Counter(), steps: Counter()}, 0

    def count(frame, event, callee):
        if event == "c_call" and "msgspec" in repr(callee):
            counted[taken - 1][callee.__name__] += 1
        elif event == "call" and _is_ours(frame):
            counted[taken - 1][frame.f_code.co_qualname] += 1

    async def stock(sku: str) -> str:
        nonlocal taken
        sys.setprofile(None)
        taken += 1
        if taken - 1 in counted:
            sys.setprofile(count)
        return "in stock"

    api.add(*(Call("stock", {"sku": f"K{n:04}"}) for n in range(steps + 2)), "done")
    await Agent(model, tools=[stock]).run("go", usage_limits=UsageLimits(request_limit=None))

    assert counted[10]["Tool.validate"] == 1
    assert counted[10]["Wire._encode"] == 2
    assert counted[10] == counted[steps]


@pytest.mark.parametrize("model", MODELS)
async def test_a_step_makes_the_same_calls_however_many_tools_are_offered(api, model):
    async def price(sku: str) -> int: ...

    async def calls_in_a_step(offered):
        counted, taken = Counter(), 0

        def count(frame, event, _):
            if event == "call" and _is_ours(frame):
                counted[frame.f_code.co_qualname] += 1

        async def stock(sku: str) -> str:
            nonlocal taken
            taken += 1
            sys.setprofile(count if taken == 2 else None)
            return "in stock"

        api.add(*(Call("stock", {"sku": f"K{n}"}) for n in range(3)), "done")
        await Agent(model, tools=[stock, *(tool(name=f"price_{n}")(price) for n in range(offered))]).run("go")
        return counted

    few = await calls_in_a_step(1)
    assert few["Wire.body"] == 1
    assert await calls_in_a_step(20) == few


def _is_ours(frame):
    """Leaves out coroutines and the code that reads the socket, which wake as often as packets come."""
    name, is_coroutine = frame.f_code.co_filename, frame.f_code.co_flags & 0x80
    return (
        name.startswith(SOURCE)
        and not is_coroutine
        and not name.endswith("_transport.py")
        and "feed" not in frame.f_code.co_name
    )


COLD_TURN = """
import json, sys

before = set(sys.modules)
import turnbuckle
on_import = set(sys.modules) - before

async def stock(sku: str, count: int = 1) -> str:
    '''Count an item.'''
    return "in stock"

assert turnbuckle.Agent("gpt-4o-mini", tools=[stock]).run_sync("go").output == "done"
print(json.dumps([sorted(on_import), sorted(set(sys.modules) - before)]))
"""

LIBRARIES = {"turnbuckle", "msgspec", "typing_extensions", "aiohttp"}
OF_AIOHTTP = {"aiohappyeyeballs", "aiosignal", "attr", "frozenlist", "idna", "multidict", "propcache", "yarl"}
CODECS_THAT_AIOHTTP_TRIES = {"brotli", "_brotli", "backports"}
NOT_NEEDED = (
    "cli",
    "server",
    "temporal",
    "testing",
    "agent.spec",
    "runtime.clis",
    "llm._anthropic",
    "llm._gemini",
)
NOT_NEEDED += ("llm._responses", "llm.local", "store._sqlite", "store._postgres", "capabilities._mcp")
NOT_NEEDED += ("capabilities._tool_search", "capabilities._process_event_stream", "toolsets._wrappers")


@pytest.mark.slow
def test_a_cold_turn_imports_only_what_is_named_here(api):
    api.add(Call("stock", {"sku": "K1"}), "done")
    done = subprocess.run([sys.executable, "-c", COLD_TURN], env=os.environ, capture_output=True, check=True)
    on_import, modules = json.loads(done.stdout)

    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    packages = {name for name in packages if not name.startswith(("_cython", "cython_", "_sysconfigdata"))}
    assert packages - LIBRARIES - OF_AIOHTTP - CODECS_THAT_AIOHTTP_TRIES == set()
    assert [name for name in modules if name.removeprefix("turnbuckle.").startswith(NOT_NEEDED)] == []
    assert [name for name in on_import if name.partition(".")[0] not in sys.stdlib_module_names] == [
        "turnbuckle",
        "turnbuckle._lazy",
    ]


async def test_a_finished_turn_is_freed_without_the_collector():
    class Connection:
        pass

    async def stock(sku: str) -> str:
        return "in stock"

    deps = Connection()
    alive = weakref.ref(deps)
    gc.disable()
    try:
        await Agent("test", tools=[stock]).run("go", deps=deps)
        del deps
        assert alive() is None
    finally:
        gc.enable()


async def test_many_asking_calls_in_one_response_cost_each_the_same():
    @tool(effects=["payments.refund"], target="order")
    async def refund(order: int) -> None: ...

    async def lines_run(size):
        async def model(messages, info):
            calls = [ToolCallPart("refund", {"order": order}) for order in range(size)]
            return ModelResponse(calls) if len(messages) == 1 else "done"

        def trace(frame, event, _):
            nonlocal lines
            lines += 1
            return trace if frame.f_code.co_filename.startswith(SOURCE) else None

        agent, lines, before = Agent(FunctionModel(model), tools=[refund]), 0, sys.gettrace()
        sys.settrace(trace)
        try:
            asked = await agent.run("go")
            result = await agent.resume(asked.session_id, asked.pending.build_results(approve_all=True))
        finally:
            sys.settrace(before)
        assert len(result.receipts) == size
        return lines

    assert await lines_run(400) < 4.05 * await lines_run(100)
