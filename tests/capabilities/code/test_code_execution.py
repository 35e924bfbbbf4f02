import asyncio
import signal

import pytest

from tests.capabilities.workspace.driving import calling, drive, python_process, results, use
from turnbuckle import Agent, ToolApproved, ToolDenied, sessions, tool
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import CodeExecution, HandleDeferredToolCalls, Hooks
from turnbuckle.exceptions import CapabilityValidationError, ToolFailed, UsageLimitExceeded, UserError
from turnbuckle.policy import Grant, Policy
from turnbuckle.store import MemoryStore
from turnbuckle.usage import UsageLimits

pytestmark = pytest.mark.slow


def script(code):
    return "run_code", {"code": code}


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @tool(effects=["payments.refund"], target="order")
    def refund(order: str, amount: int = 1) -> dict:
        refunded.append(order)
        return {"amount": amount}

    return refund


def test_it_runs_under_the_grant_that_it_brings():
    run = drive(CodeExecution(), script("print('sum:')\n{'total': sum(range(5))}"))
    assert results(run)[0].content == 'sum:\n{"total":10}'
    assert [(r.effects, r.allowed_by, r.status) for r in run.receipts] == [
        (("code.run",), "capability", "passed")
    ]
    assert drive(CodeExecution(), script("1"), policy=Policy(strict=True)).status == "suspended"
    assert results(drive(CodeExecution(), script("1"), policy=Policy(deny=["code.*"])))[0].outcome == "denied"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("print('before')\n1 / 0", "before\nTraceback"),
        ("def f(:", "SyntaxError"),
        ("while True: pass", "TimeoutError"),
        ("while True:\n  try:\n    while True: pass\n  except BaseException: pass", "time"),
        ("import time; time.sleep(1000)", "TimeoutError"),
        ("import asyncio\nwhile True: await asyncio.sleep(0.2)", "TimeoutError"),
        ("import asyncio; await asyncio.sleep(1000)", "TimeoutError"),
        ("x = 'a' * 10**9", "MemoryError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("open('notes.txt', 'w')", "PermissionError"),
        ("import os; os.environ['PATH']", "not supported"),
        ("import subprocess", "ModuleNotFoundError"),
        ("await run_code(code='1')", "NameError"),
        ("#" * 1_000_001, "limit of 1,000,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_or_a_limit_is_the_result(code, said):
    result = use(CodeExecution(timeout=0.5), "run_code", code=code)
    assert result.outcome == "failed"
    assert said in result.content


@pytest.mark.parametrize(
    "code",
    ["10**10000", "x = []; x.append(x); x", "{(1, 2): {3}}", "lambda: 1", "b'\\xff'", "class A: pass\nA()"],
)
def test_any_value_can_end_a_script(code):
    assert use(CodeExecution(), "run_code", code=code).outcome == "success"


def test_output_is_bounded():
    shown = use(
        CodeExecution(max_output=100), "run_code", code="for n in range(50000): print(n)\n'z' * 10**6"
    )
    assert len(shown.content) < 300
    assert shown.content.startswith("0\n1\n")
    assert "49999\nzzz" in shown.content


def test_each_inner_call_passes_the_gate(refund, refunded):
    code = (
        "print((await refund('TEST-1', amount=5))['amount'])\n"
        "try:\n  await refund(order='A-17')\nexcept PermissionError as error:\n  print(error)"
    )
    policy = Policy(grants=[Grant("payments.refund", targets=["TEST-*"])])
    run = drive(CodeExecution(), script(code), tools=[refund], policy=policy)
    assert (run.status, list(run.pending), refunded) == ("completed", [], ["TEST-1"])
    assert results(run)[0].content.startswith("5\nThe call was denied. It would have to wait")
    assert [(r.tool_name, r.targets, r.status) for r in run.receipts] == [
        ("refund", ("TEST-1",), "passed"),
        ("refund", ("A-17",), "denied"),
        ("run_code", (), "passed"),
    ]


def test_a_denied_effect_stays_denied(refund, refunded):
    policy = Policy(grants=[Grant("payments.refund")], deny=["payments.*"])
    (result,) = results(drive(CodeExecution(), script("await refund('A')"), tools=[refund], policy=policy))
    assert "PermissionError: The call was denied. The policy denies payments.refund." in result.content
    assert not refunded


def test_an_inner_call_can_be_approved_inline(refund, refunded):
    def approver(ctx, requests):
        return {
            c.id: ToolApproved(by="ops") if c.args["order"] == "A" else ToolDenied("No.") for c in requests
        }

    code = "print('once')\nawait refund('A')\nawait refund('B')"
    run = drive([CodeExecution(), HandleDeferredToolCalls(approver)], script(code), tools=[refund])
    assert (refunded, run.receipts[0].allowed_by) == (["A"], "approval:ops")
    assert results(run)[0].content.count("once") == 1
    *_, error, note = results(run)[0].content.splitlines()
    assert error == "PermissionError: No."
    assert note.endswith('do not repeat them: refund with {"order":"A","amount":1}.')


def test_hooks_see_inner_calls_and_their_edits_reach_the_script(refund):
    hooks = Hooks()

    @hooks.on.after_tool_execute(tools=["refund"])
    def mask(ctx, *, call, tool_def, args, result):
        return "masked"

    policy = Policy(grants=[Grant("payments.refund")])
    run = drive([CodeExecution(), hooks], script("await refund('A')"), tools=[refund], policy=policy)
    assert results(run)[0].content == "masked"


def test_calls_overlap_and_those_left_running_are_finished():
    both, finished = asyncio.Barrier(2), []

    @tool(name="meet-up")
    async def meet(who: str) -> str:
        await both.wait()
        finished.append(who)
        return who

    code = "import asyncio\nmeet_up('c'); meet_up('d')\nawait asyncio.gather(meet_up('a'), meet_up('b'))"
    run = drive(CodeExecution(), script(code), tools=[meet])
    assert results(run)[0].content == '["a","b"]'
    assert sorted(finished) == ["a", "b", "c", "d"]
    assert [receipt.status for receipt in run.receipts] == ["passed"] * 5


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("await refund(amount='x')", "ValueError"),
        ("await refund('A', order='B')", "TypeError"),
        ("await refund({(1, 2): 3})", "ValueError: order: Expected `str`"),
        ("await sold_out()", "RuntimeError: None left."),
        ("await hidden()", "NameError"),
    ],
)
def test_a_wrong_call_raises_in_the_script(refund, code, said):
    def sold_out() -> str:
        raise ToolFailed("None left.")

    def hidden() -> str:
        return "found"

    capability = CodeExecution(allowed_tools=["refund", "sold_out"])
    assert said in results(drive(capability, script(code), tools=[refund, sold_out, hidden]))[0].content


SWALLOWING = "for _ in range(50):\n  try: await step()\n  except BaseException: pass"


def test_a_script_cannot_swallow_a_fault_of_the_turn():
    ran = []

    def step() -> None:
        ran.append(1)
        raise KeyError("a bug in the tool")

    with pytest.raises(KeyError, match="a bug in the tool"):
        drive(CodeExecution(), script(SWALLOWING), tools=[step])
    assert ran == [1]


def test_inner_calls_count_against_the_limit():
    ran = []
    step = tool(lambda: ran.append(1), name="step")
    agent = Agent(calling(script(SWALLOWING)), tools=[step], capabilities=[CodeExecution()])
    with pytest.raises(UsageLimitExceeded):
        agent.run_sync("Go.", usage_limits=UsageLimits(tool_calls_limit=3))
    assert len(ran) == 2


def test_a_tool_can_be_passed_around_and_awaited_beside_a_sleep():
    def double(n: int) -> int:
        return 2 * n

    code = (
        "import asyncio\n"
        "async def later(f):\n  await asyncio.sleep(0.01)\n  return await f(3)\n"
        "await asyncio.gather(later(double), double(1), asyncio.sleep(0.02))"
    )
    assert results(drive(CodeExecution(), script(code), tools=[double]))[0].content == "[6,2,null]"


def test_a_process_that_cancels_a_busy_script_exits_cleanly():
    source = """
import asyncio
from tests.capabilities.workspace.driving import calling
from turnbuckle import Agent
from turnbuckle.capabilities import CodeExecution

async def main():
    def give_up() -> None:
        loop.call_soon_threadsafe(loop.call_later, 0.1, turn.cancel)

    loop = asyncio.get_running_loop()
    model = calling(("run_code", {"code": "await give_up()\\nwhile 1: pass"}))
    agent = Agent(model, tools=[give_up], capabilities=[CodeExecution(timeout=900)])
    turn = asyncio.create_task(agent.run("Go."))
    await asyncio.wait([turn])
    assert turn.cancelled()

asyncio.run(main())
"""
    with python_process(source) as process:
        assert process.wait() == 0


def test_time_in_tools_is_not_the_scripts():
    async def slow() -> str:
        await asyncio.sleep(1.6)  # past the limit, and the second of grace after which a worker is killed
        return "worth the wait"

    run = drive(CodeExecution(timeout=0.3), script("await slow()"), tools=[slow])
    assert results(run)[0].content == "worth the wait"


async def test_cancelling_closes_the_inner_call_and_the_script():
    started = asyncio.Event()

    async def hang() -> None:
        started.set()
        await asyncio.Event().wait()

    store = MemoryStore()
    agent = Agent(calling(script("await hang()")), tools=[hang], capabilities=[CodeExecution()], store=store)
    turn = asyncio.create_task(agent.run("Go.", session_id="s"))
    await started.wait()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    receipts = await sessions.receipts(store, "s")
    assert [(r.tool_name, r.status) for r in receipts] == [("hang", "unknown"), ("run_code", "unknown")]
    assert (await agent.run("Again.", session_id="s")).status == "completed"


def crashing_agent(folder):
    @tool(effects=["payments.refund"])
    def refund(order: str) -> None:
        with (folder / "ledger").open("a") as ledger:
            ledger.write(order)
        if order == "B":
            signal.raise_signal(signal.SIGKILL)

    return Agent(
        calling(script("for order in 'ABC': await refund(order)")),
        tools=[refund],
        capabilities=[CodeExecution()],
        policy=Policy(grants=[Grant("payments.refund")]),
        store=f"sqlite:///{folder}/agent.db",
    )


def test_a_script_cut_off_by_a_kill_is_not_run_again(tmp_path):
    source = (
        "import pathlib, sys; from tests.capabilities.code.test_code_execution import crashing_agent;"
        "crashing_agent(pathlib.Path(sys.argv[1])).run_sync('Go.', session_id='s')"
    )
    with python_process(source, tmp_path) as process:
        assert process.wait() == -signal.SIGKILL
    agent = crashing_agent(tmp_path)
    (asked,) = agent.resume_sync("s").pending
    assert (asked.kind, asked.tool_name) == ("outcome_unknown", "run_code")
    run = agent.resume_sync("s", {asked.id: ToolDenied()})
    assert (run.status, (tmp_path / "ledger").read_text()) == ("completed", "AB")
    assert sorted((r.tool_name, r.status) for r in run.receipts) == [
        ("refund", "passed"),
        ("refund", "unknown"),
        ("run_code", "unknown"),
    ]


def test_it_loads_from_a_spec_and_can_be_deferred(tmp_path):
    spec = tmp_path / "agent.yaml"
    spec.write_text("model: test\ncapabilities:\n- CodeExecution: {timeout: 2, id: py, defer_loading: true}")
    agent = load_agent(spec)
    agent.model = calling(("load_capability", {"id": "py"}), script("6 * 7"))
    assert results(agent.run_sync("Go."))[1].content == "42"


def test_it_needs_its_feature_and_sound_limits():
    with pytest.raises(
        CapabilityValidationError, match="code_execution, needed by the capability CodeExecution"
    ):
        Agent("test", capabilities=[CodeExecution()], runtime="plugin-harness")
    with pytest.raises(UserError, match="max_memory_mb"):
        CodeExecution(max_memory_mb=None)
