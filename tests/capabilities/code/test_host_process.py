"""What a script can do to the process that runs the agent."""

import os
import tracemalloc

import pytest

from tests.capabilities.workspace.driving import drive, python_process, results
from turnbuckle.capabilities import CodeExecution

pytestmark = pytest.mark.slow

# Each fits in the sandbox, where its parts are shared or need no escapes.
SHARED = """
import collections, dataclasses, pathlib
text = 'a' * 10**6
many = [text] * 100
def doubled(inner, times):
    for _ in range(times):
        inner = [inner, inner]
    return inner
@dataclasses.dataclass
class Box:
    inner: list
"""
LARGE = [
    "many",
    "{'rows': (many,)}",
    "[{text: 1}] * 100",
    "[{text}] * 100",
    "Box(many)",
    "collections.namedtuple('Pair', 'a b')(many, 1)",
    "[text.encode()] * 100",
    "[pathlib.Path(text)] * 100",
    "[ValueError(text)] * 100",
    "[10**4000] * 20_000",
    "doubled([], 22)",
    "'\\0' * 4_000_000",
]


def run(code, *tools):
    """What the model is told, and the most megabytes that Python held meanwhile."""
    drive(CodeExecution(), ("run_code", {"code": "1"}))  # Imports are not to be counted.
    tracemalloc.start()
    try:
        turn = drive(CodeExecution(max_memory_mb=16), ("run_code", {"code": SHARED + code}), tools=tools)
        return results(turn)[0].content, tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", LARGE)
def test_a_value_that_is_large_as_json_is_never_serialised(value):
    told, peak = run(f"print('before')\n{value}")
    assert told.startswith("before\n[The code ran, but its value is over the memory limit")
    assert peak < 16


@pytest.mark.parametrize("value", LARGE)
def test_nor_is_such_an_argument(value):
    def keep(value) -> str:
        return "called"

    told, peak = run(f"try: print(await keep({value}))\nexcept MemoryError as error: print(error)", keep)
    assert told.startswith("keep was not called.")
    assert peak < 16


def test_all_the_calls_of_a_script_share_the_limit():
    def count(texts: list[str]) -> int:
        return len(texts)

    code = """
for size in (2, 2, 13, 1):
    try: print(await count(many[:size]))
    except MemoryError: print('refused')
"""
    assert run(code, count)[0] == "2\n2\nrefused\n1"


def test_a_value_that_is_nested_too_deeply_to_measure():
    told, _ = run("x = []\nfor _ in range(50_000): x = [x]\nx")
    assert "no JSON form" in told


FORKING = """
import os, signal, warnings
from tests.capabilities.workspace.driving import use
from turnbuckle.capabilities import CodeExecution

def calculate():
    with warnings.catch_warnings(record=True) as warned:
        result = use(CodeExecution(), "run_code", code="6 * 7")
    print(result.outcome, len([each for each in warned if "spawn" in str(each.message)]), flush=True)

def in_a_child():
    if not (child := os.fork()):
        signal.alarm(20)
        calculate()
        os._exit(0)
    os.waitpid(child, 0)

in_a_child()
calculate()
in_a_child()
calculate()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_a_child_runs_code_unless_it_was_forked_after_a_script():
    with python_process(FORKING) as process:
        assert process.stdout.read().splitlines() == ["success 0", "success 0", "failed 1", "success 0"]
