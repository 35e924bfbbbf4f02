"""Kills real processes part way through a turn of several tools, resumes the turn, and checks it.

    python crashes.py                 once at every boundary
    python crashes.py KILLS [SEED]    at random boundaries and moments

A boundary is a moment just before or after a journal write, or inside a tool just before or after its
effect. A turn's folder holds the store, `effects` (a line for each effect) and `committed` (a line for each
message whose write returned).
"""

import asyncio
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from turnbuckle import Agent, Grant, ModelResponse, Policy, RunContext, ToolCallPart, sessions, tool
from turnbuckle import ToolApproved as Approved
from turnbuckle import ToolOutcome as Happened
from turnbuckle.capabilities import Hooks
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import verify
from turnbuckle.store import SQLiteStore
from turnbuckle.turn.journal import MessageAdded

STEPS = [
    [("charge", "c1"), ("charge", "c2"), ("reserve", "r1")],
    [("refund", "f1")],
    [("ship", "s1")],
]
EFFECTS = sorted(item for step in STEPS for _, item in step)


def lines(path):
    return path.read_text().split() if path.exists() else []


def note(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def make_agent(folder, boundary):
    def act(item):
        boundary()
        note(folder / "effects", item)
        boundary()
        return f"did {item} for card-4242"

    @tool(effects="charge")
    def charge(item: str) -> str:
        return act(item)

    @tool(effects="reserve", idempotent=True)
    async def reserve(ctx: RunContext, item: str) -> str:
        note(folder / "keys", ctx.idempotency_key)
        return "already reserved" if item in lines(folder / "effects") else act(item)

    @tool(effects="refund")
    async def refund(item: str) -> str:
        return act(item)

    @tool(effects="ship")
    async def ship(item: str) -> str:
        return act(item)

    async def model(messages, info):
        step = len(messages) // 2
        if step == len(STEPS):
            return "done"
        return ModelResponse([ToolCallPart(name, {"item": item}) for name, item in STEPS[step]])

    def mask(ctx, *, result, **_):
        boundary()
        return result.replace("card-4242", "a card")

    class Store(SQLiteStore):
        async def open(self, session_id, **options):
            inner = await super().open(session_id, **options)

            class Journal:
                state, close, queue_was_empty, held = inner.state, inner.close, False, ()

                def hold(self, entries):
                    boundary()
                    inner.hold(entries)
                    self.held += tuple(entries)
                    boundary()

                async def append(self, entries, spend=()):
                    boundary()
                    await inner.append(entries, spend)
                    written, self.held = (*self.held, *entries), ()
                    for entry in written:
                        if isinstance(entry, MessageAdded):
                            note(folder / "committed", entry.message.timestamp.isoformat())
                    boundary()

            return Journal()

    return Agent(
        FunctionModel(model),
        tools=[charge, reserve, refund, ship],
        capabilities=[Hooks(after_tool_execute=mask)],
        policy=Policy(grants=[Grant("charge"), Grant("reserve", max_uses=1), Grant("ship")]),
        store=Store(folder / "store.db"),
    )


async def finish(folder, boundary=lambda: None):
    """Take the turn to its end as an honest operator would, looking up each outcome that is unknown."""
    agent = make_agent(folder, boundary)
    started = await agent.store.entries("s")
    result = await (agent.resume("s") if started else agent.run("go", session_id="s"))
    while result.pending:
        done = lines(folder / "effects")
        happened = {c.id for c in result.pending if c.kind == "outcome_unknown" and c.args["item"] in done}
        result = await agent.resume(
            "s", {call.id: Happened("done") if call.id in happened else Approved() for call in result.pending}
        )
    await agent.store.close()
    return result


async def check(folder):
    """Finish the turn, then assert that nothing was repeated, lost, leaked or left unreceipted."""
    result = await finish(folder)
    store = SQLiteStore(folder / "store.db")
    chain = await sessions.receipts(store, "s")

    assert result.output == "done"
    assert sorted(lines(folder / "effects")) == EFFECTS
    assert len(set(lines(folder / "keys"))) == 1
    assert set(lines(folder / "committed")) <= {m.timestamp.isoformat() for m in result.all_messages()}
    assert len(result.all_messages()) == 2 * len(STEPS) + 2
    assert verify(chain)
    assert sorted({receipt.args["item"] for receipt in chain}) == EFFECTS
    assert "card-4242" not in repr(await store.entries("s"))
    await store.close()


def run(folder, fatal):
    """Die at the boundary numbered `fatal`."""
    passed = itertools.count()

    def boundary():
        if next(passed) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    asyncio.run(finish(folder, boundary))


def run_forked(folder, fatal, kill_after=None):
    """Run in a child, which is also killed from outside after `kill_after` seconds. Says if it was killed."""
    if (child := os.fork()) == 0:
        try:
            run(folder, fatal)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def every_boundary(root):
    for fatal in itertools.count():
        folder = root / str(fatal)
        folder.mkdir()
        killed = run_forked(folder, fatal)
        asyncio.run(check(folder))
        if not killed:
            break
    return fatal


def random_points(root, kills, seed):
    """Kill at boundaries and at arbitrary moments, also while a turn is being resumed."""
    choose, done = random.Random(seed), 0
    for number in itertools.count():
        folder = root / str(number)
        folder.mkdir()
        for _ in range(choose.randint(1, 3)):
            timed = choose.random() < 0.5
            fatal, delay = (None, choose.uniform(0, 0.08)) if timed else (choose.randrange(70), None)
            done += done < kills and run_forked(folder, fatal, delay)
        asyncio.run(check(folder))
        shutil.rmtree(folder)
        if done == kills:
            break
    return number + 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        if len(sys.argv) > 1:
            turns = random_points(Path(root), int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
            print(f"{sys.argv[1]} kills in {turns} turns: no effect repeated, no message lost, chains verify")
        else:
            print(every_boundary(Path(root)), "boundaries")
