"""What Turnbuckle adds to one turn of each agent CLI: `scripts/isolated python benchmarks/cli_overhead.py`.

The bare turn starts the same pinned program with the same configuration, from folders that stay warm, sends
the same prompt and stops the clock at the answer. Turnbuckle's turn is a whole `Agent.run`, so it also pays
for its private folder, its watcher and ending the process. The two alternate, and the medians are compared.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from turnbuckle import Agent
from turnbuckle.config import RuntimeConfig
from turnbuckle.runtime.clis._process import Process
from turnbuckle.testing import ScriptedAPI

BIN = Path(__file__).parents[1] / ".tools" / "bin"
CLIS = {
    "claude-code": ("claude", "claude-sonnet-4-5"),
    "codex": ("codex", "gpt-5.5"),
    "gemini-cli": ("gemini", "gemini-2.5-pro"),
}
TARGET_MS = 50


class Bare:
    """Repeats a recorded turn on the CLI with nothing but blocking pipes."""

    @classmethod
    async def record(cls, agent):
        self = cls()
        with (
            patch.object(Process, "__init__", autospec=True, side_effect=Process.__init__) as started,
            patch.object(Process, "send", autospec=True, side_effect=Process.send) as sent,
            patch("shutil.rmtree"),  # its configuration stays for the repeats
        ):
            await agent.run("Hello.")
        _, self.command, self.cwd, self.env, *_ = started.call_args.args
        self.messages = [call.args[1] for call in sent.call_args_list]
        return self

    def turn(self):
        began = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            self.command, cwd=self.cwd, env=self.env, start_new_session=True, **pipes
        ) as cli:
            self._converse(cli)
            seconds = time.perf_counter() - began
            os.killpg(cli.pid, signal.SIGTERM)
        return seconds

    def _converse(self, cli):
        replies, ids = map(json.loads, cli.stdout), {}
        for message in self.messages:
            if "params" in message:
                fresh = {key: value for key, value in ids.items() if key in message["params"]}
                message = {**message, "params": message["params"] | fresh}
            cli.stdin.write(json.dumps(message).encode() + b"\n")
            cli.stdin.flush()
            if "id" in message:
                result = next(reply for reply in replies if reply.get("id") == message["id"])["result"]
                if session := result.get("sessionId") or result.get("thread", {}).get("id"):
                    ids = {"sessionId": session, "threadId": session}
                if "stopReason" in result:
                    return
        next(
            reply
            for reply in replies
            if reply.get("type") == "result" or reply.get("method") == "turn/completed"
        )


async def measure(runtime, api, rounds):
    program, model = CLIS[runtime]
    config = RuntimeConfig(
        preferred_runtime=runtime, fallback_allowed=False, metadata={"command": BIN / program}
    )
    agent = Agent(model, runtime=config)
    bare = await Bare.record(agent)
    api.requests.clear()
    theirs, ours = [], []
    for _ in range(rounds):
        theirs.append(bare.turn())
        began = time.perf_counter()
        await agent.run("Hello.")
        ours.append(time.perf_counter() - began)
    assert len(api.requests) == 2 * rounds, "A turn did not reach the model."
    return median(theirs) * 1000, median(ours) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="*", default=list(CLIS))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    added = []
    with tempfile.TemporaryDirectory() as home, ScriptedAPI() as api:
        os.environ.update(api.env, HOME=home, TMPDIR=home)
        tempfile.tempdir = home
        print("| Runtime | Bare CLI | Through Turnbuckle | Added |\n|---|---|---|---|")
        for runtime in args.runtimes:
            theirs, ours = asyncio.run(measure(runtime, api, args.rounds))
            added.append(ours - theirs)
            print(f"| `{runtime}` | {theirs:.0f} ms | {ours:.0f} ms | {added[-1]:+.0f} ms |", flush=True)
    return max(added) >= TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
