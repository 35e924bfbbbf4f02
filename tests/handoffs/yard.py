"""Three agents deep. Run as a program, it is killed inside the innermost tool."""

import os
import signal
import sys
from pathlib import Path

from tests.handoffs.support import call, caller, scripted
from turnbuckle import Agent, tool
from turnbuckle.policy import Grant, Policy


def build(folder, *, dies=False, idempotent=False):
    def note(line):
        with Path(folder, "log").open("a") as log:
            print(line, file=log)

    @tool(effects=["stock.reserve"])
    def reserve() -> str:
        note("reserve")
        return "reserved"

    @tool(effects=["stock.scrap"], idempotent=idempotent)
    def scrap() -> str:
        note("scrap")
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return "scrapped"

    yard = Agent(scripted(call("reserve"), call("scrap")), name="yard", tools=[reserve, scrap])
    policy = Policy(grants=[Grant("stock.*")])
    return caller(caller(yard, name="middle"), policy=policy, store=f"sqlite:///{folder}/a.db")


if __name__ == "__main__":
    build(sys.argv[1], dies=True, idempotent="idempotent" in sys.argv[2:]).run_sync("hi", session_id="s")
