"""What the hook adds to a granted call of an agent CLI: `scripts/isolated python benchmarks/hook.py`.

It installs the hook, and runs the installed commands through a shell as a CLI does: one before the call
and one after it. The time is that of both. The exit status is 1 if a median misses the target.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TARGET_MS = 100
POLICY = "grants: [{effect: shell.execute, targets: ['git *', 'head *']}]"
TURNBUCKLE = [sys.executable, "-m", "turnbuckle"]


def timed(command, event):
    began = time.perf_counter()
    done = subprocess.run(command, shell=True, input=json.dumps(event).encode(), capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done
    return (time.perf_counter() - began) * 1000


def measure(name, options, calls):
    shown = subprocess.check_output([*TURNBUCKLE, "hook", "install", "claude-code", "--show", *options])
    hooks = json.loads(shown)["hooks"]
    call = {"session_id": name, "cwd": str(Path.cwd()), "tool_name": "Bash"}
    call["tool_input"] = {"command": "git log | head -5"}

    def one_call():
        events = ("PreToolUse", "PostToolUse")
        return sum(
            timed(hooks[each][0]["hooks"][0]["command"], call | {"hook_event_name": each}) for each in events
        )

    first, before = one_call(), os.times()
    for _ in range(calls):
        one_call()
    cpu = (sum(os.times()[2:4]) - sum(before[2:4])) * 1000 / calls
    pairs = [(one_call(), 2 * timed(f"{sys.executable} -IS -c pass || exit 2", {})) for _ in range(calls)]
    times, floors = map(sorted, zip(*pairs, strict=True))
    print(
        f"{name}: median {median(times):.0f} ms, best {times[0]:.0f}, worst {times[-1]:.0f}, "
        f"first call {first:.0f}. CPU of the hook's processes, without the resident: {cpu:.0f} ms. "
        f"Two empty scripts: median {median(floors):.0f} ms, best {floors[0]:.0f}."
    )
    return median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100)
    calls = parser.parse_args().calls
    with tempfile.TemporaryDirectory() as folder:  # the resident processes leave when it is removed
        os.chdir(folder)
        os.environ["XDG_RUNTIME_DIR"] = folder
        Path("policy.yaml").write_text(POLICY)
        medians = [measure("SQLite", ["--policy", "policy.yaml", "--store", "local.db"], calls)]
        serve = [*TURNBUCKLE, "serve", "--policy", "policy.yaml", "--store", "served.db", "--port", "0"]
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
            try:
                os.environ["TURNBUCKLE_TOKEN"] = server.stderr.readline().split()[-1]
                url = re.search(r"http://\S+", server.stderr.readline())[0]
                medians.append(measure("Server on loopback", ["--server", url], calls))
            finally:
                server.terminate()
    return max(medians) >= TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
