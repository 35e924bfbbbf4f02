"""A scripted model, and the three ways to run an agent."""

import asyncio
from functools import partial

import pytest

from turnbuckle.messages import ModelResponse, TextPart, ToolCallPart
from turnbuckle.models.function import FunctionModel


def call(name, /, **args):
    return ModelResponse([ToolCallPart(name, args)])


def says(text):
    return ModelResponse([TextPart(text)])


class Script(FunctionModel):
    """Gives its replies in turn, raising those that are exceptions, and keeps what it was sent."""

    def __init__(self, *replies):
        super().__init__(self._reply)
        self.replies, self.sent, self.infos = list(replies), [], []

    async def _reply(self, messages, info):
        self.sent.append(messages)
        self.infos.append(info)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @property
    def offered(self):
        return [[tool.name for tool in info.function_tools] for info in self.infos]

    @property
    def heard(self):
        """The content of the last part of each request."""
        return [messages[-1].parts[-1].content for messages in self.sent]


async def _awaited(agent, prompt):
    return (await agent.run(prompt)).output


async def _sync(agent, prompt):
    return (await asyncio.to_thread(agent.run_sync, prompt)).output


async def _streamed(agent, prompt):
    async with agent.run_stream(prompt) as stream:
        return await stream.get_output()


WAYS = {"run": _awaited, "run_sync": _sync, "run_stream": _streamed}
each_way = partial(pytest.mark.parametrize, "run", WAYS.values(), ids=WAYS)()


def double(number: int) -> int:
    """Double a number."""
    return number * 2
