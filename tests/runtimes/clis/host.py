"""A host in a process of its own: `host.py RUNTIME WORKSPACE [hang] [builtins]` runs the session "s"."""

import sys
import threading
from pathlib import Path

from tests.runtimes.clis.rig import agent_on
from turnbuckle import tool
from turnbuckle.policy import Grant, Policy


def payroll(runtime, workspace, *, hang=False, builtins=False):
    @tool(effects=["payments.send"], target="to")
    def pay(to: str) -> str:
        with (workspace / "ledger").open("a") as ledger:
            print(to, file=ledger)
        if hang:
            threading.Event().wait()
        return f"paid {to}"

    policy = Policy(grants=[Grant("payments.send", targets=["staff"]), Grant("shell.execute")])
    store = f"sqlite:///{workspace.parent}/sessions.db"
    return agent_on(runtime, workspace, {"builtin_tools": builtins}, tools=[pay], policy=policy, store=store)


if __name__ == "__main__":
    agent = payroll(sys.argv[1], Path(sys.argv[2]), hang="hang" in sys.argv, builtins="builtins" in sys.argv)
    print(agent.run_sync("Pay them.", session_id="s").status)
