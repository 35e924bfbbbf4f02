"""Starts one llama.cpp process for each model, and shares it between all turns, threads and event loops.

The engine cannot live in this process: it holds the GIL while it loads, takes over SIGINT, and can abort on a
bad file. Its key travels over a pipe, never in arguments or the environment, where others can read it.
"""

import atexit
import json
import os
import secrets
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec

from turnbuckle.exceptions import MissingExtraError, UserError

_engines: dict[str, "Engine"] = {}
_lock = threading.Lock()


class Engine:
    """One llama.cpp process, which all requests for its model share.

    `url` resolves once the model is downloaded and loaded. Cancelling a wait for it does not stop the engine.
    """

    def __init__(self, name: str) -> None:
        if not all(map(find_spec, ("xllamacpp", "huggingface_hub", "gguf", "filelock"))):
            raise MissingExtraError("A local model", "local")
        self.key = secrets.token_urlsafe(32)
        options = {
            "name": name,
            "key": self.key,
            "threads": _setting("TURNBUCKLE_LOCAL_THREADS") or _usual_threads(),
            "context": context_window(),
        }
        self.url: Future[str] = Future()
        self.url.set_running_or_notify_cancel()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "turnbuckle.llm.local._serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C cancels a turn, and the next one still needs the engine
        )
        threading.Thread(target=self._greet, args=(name, options), name="local model", daemon=True).start()

    def _greet(self, name: str, options: dict[str, object]) -> None:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(OSError):  # it has died already, which the missing reply shows
            os.write(self.process.stdin.fileno(), json.dumps(options).encode() + b"\n")
        with self.process.stdout as replies:
            reply = json.loads(replies.readline() or "{}")
        if "url" in reply:
            self.url.set_result(reply["url"])
            return
        self.stop()
        crash = (
            f"llama.cpp ended with status {self.process.returncode} while loading {name}. "
            "Check that the file is whole and that it fits in memory."
        )
        self.url.set_exception(UserError(reply.get("error", crash)))

    def stop(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


def engine_for(name: str) -> Engine:
    """The engine for `name`, started afresh if there is none or it has died."""
    with _lock:
        if (engine := _engines.get(name)) and engine.process.poll() is None:
            return engine
        if engine:
            engine.stop()
        engine = _engines[name] = Engine(name)
        return engine


def context_window() -> int:
    return _setting("TURNBUCKLE_LOCAL_CONTEXT") or 8192


def _usual_threads() -> int:
    """Choose a thread count.

    All threads wait for the slowest, so past four, leave half the processors free.
    """
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, max(4, usable // 2), 16)


def _setting(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise UserError(f"{variable} must be a whole number above zero, not {text!r}.")
    return int(text) if text else None


@atexit.register
def stop_engines() -> None:
    while _engines:
        _engines.popitem()[1].stop()
