"""Has a scripted model make given tool calls, and reads back what it was told."""

import os
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from turnbuckle import Agent
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Grant, Policy

ANYTHING = Policy(grants=[Grant("*")])
REPOSITORY = Path(__file__).parents[3]


def calling(*calls, seen=None):
    """A model that makes one (name, arguments) call at each step. `seen` gets each step's AgentInfo."""

    async def answer(messages, info):
        if seen is not None:
            seen.append(info)
        step = sum(isinstance(message, ModelResponse) for message in messages)
        return ModelResponse([ToolCallPart(*calls[step])]) if step < len(calls) else "Done."

    return FunctionModel(answer)


def drive(capability, *calls, seen=None, **options):
    capabilities = capability if isinstance(capability, list) else [capability]
    return Agent(calling(*calls, seen=seen), capabilities=capabilities, **options).run_sync("Go.")


def results(run):
    parts = (part for message in run.all_messages() for part in message.parts)
    return [part for part in parts if part.part_kind in ("tool-return", "retry-prompt")]


def use(capability, tool, /, **args):
    """The result of one call that the policy allows."""
    (result,) = results(drive(capability, (tool, args), policy=ANYTHING))
    return result


def names(info):
    return [tool.name for tool in info.function_tools]


class Lifeline:
    """A named pipe that processes hold open. It reaches its end only once every one of them has gone."""

    def __init__(self, path):
        self.path = path
        os.mkfifo(path)
        self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read(self, patience=30):
        """What a holder wrote, or nothing if all have gone."""
        assert select.select([self._reader], [], [], patience)[0], "A process still holds the pipe."
        return os.read(self._reader, 4096)

    def wait_for_end(self):
        while self.read():
            pass
        os.close(self._reader)


@contextmanager
def python_process(source, *args):
    command = [sys.executable, "-c", source, *map(str, args)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
