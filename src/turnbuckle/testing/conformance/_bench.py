"""What a probe works with: agents on the runtime, a scripted API, and a tool that leaves a trace."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from turnbuckle.agent import Agent
from turnbuckle.config import RuntimeConfig
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import MessageList, ModelRequest
from turnbuckle.models import ModelRequestParameters
from turnbuckle.policy import Grant, Policy
from turnbuckle.runtime._selection import RuntimeChoice, Selected
from turnbuckle.store import Store, open_store
from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Call
from turnbuckle.testing._scripted_api import ScriptedAPI
from turnbuckle.tools import Tool
from turnbuckle.turn.pending import Answers, ToolOutcome
from turnbuckle.turn.result import AgentRunResult

EFFECT = "conformance.stamp"
SESSION = "conformance"


class Disproved(Exception):
    """The runtime did not do what the probe is about."""


class NotApplicable(Exception):
    """The promise is not one that this kind of runtime makes."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Disproved(otherwise)


def mode_of(selected: Selected) -> str:
    return selected.matrices(Policy())[0].runner.mode


def word() -> str:
    """Text that a runtime can only have got from where the probe put it."""
    return f"w{os.urandom(5).hex()}"


def holds(request: Request, *texts: str) -> bool:
    """Whether the model was sent these, in any role: a runtime may have to quote them in its prompt."""
    body = json.dumps(request.body)
    return all(text in body for text in texts)


def call(name: str, **args: Any) -> Callable[[Request], Call]:
    """A step that calls one of our tools, under whatever prefix the runtime gave it."""
    return lambda request: Call(
        next((tool for tool in request.tool_names if tool.endswith(name)), name), args
    )


class Bench:
    """One probe's fixtures: its scripted API, its folder, and agents on the runtime under test."""

    def __init__(
        self,
        runtime: RuntimeChoice,
        selected: Selected,
        model: str,
        api: ScriptedAPI,
        folder: Path,
        patience: float,
    ) -> None:
        self.api = api
        self.folder = folder
        self.patience = patience
        """Seconds to wait for something that a correct runtime does at once."""
        self.features = selected.available
        self.has_tools = {"simple_tools", "tool_loop"} <= self.features
        self.text_only = selected.text_only
        self.by_hand = mode_of(selected) == "prompt-handoff"
        self.stamped: list[str] = []
        self.secret = word()
        """A random word that appears in every result of `stamp`, and nowhere else."""
        if isinstance(runtime, RuntimeConfig):  # for a program that inherits no variables
            env = {**(runtime.metadata.get("env") or {}), **api.env}
            runtime = dataclasses.replace(runtime, metadata={**runtime.metadata, "env": env})
        self._runtime = runtime
        self._model = LLM(model)  # not a name, which a custom resolver could send to a real service
        self._stores: list[Store] = []

    def agent(self, **options: Any) -> Agent[Any, Any]:
        options.setdefault("policy", Policy([Grant(EFFECT)]))
        return Agent(self._model, runtime=self._runtime, **options)

    def stamp(self, **options: Any) -> Tool:
        def stamp(label: str) -> str:
            """Stamp a label."""
            self.stamped.append(label)
            return f"stamped {label} {self.secret}"

        return Tool(stamp, effects=[EFFECT], **options)

    def store(self, name: str) -> Store:
        """A new connection to a SQLite file, such as another process would have."""
        self._stores.append(open_store(self.folder / f"{name}.db"))
        return self._stores[-1]

    async def copy_of(self, store: Store) -> Store:
        """The session as a process that died now would leave it."""
        copy = self.store(word())
        journal = await copy.open(SESSION)
        await journal.append(await store.entries(SESSION))
        await journal.close()
        return copy

    async def close(self) -> None:
        for store in self._stores:
            await store.close()

    async def run(
        self, agent: Agent[Any, Any], prompt: Any = "Go on.", **options: Any
    ) -> AgentRunResult[Any]:
        return await self._carried(agent, await agent.run(prompt, **options))

    async def resume(self, agent: Agent[Any, Any], answers: Answers | None = None) -> AgentRunResult[Any]:
        return await self._carried(agent, await agent.resume(SESSION, answers))

    async def _carried(self, agent: Agent[Any, Any], result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        """Play the person of a copy-and-paste runtime, who takes each prompt to the model."""
        while result.session_id and result.pending and (question := result.pending[0]).kind == "handoff":
            messages = MessageList([ModelRequest.user_text_prompt(question.args["prompt"])])
            response = await self._model.request(messages, {}, ModelRequestParameters())
            actions = [{"tool": part.tool_name, "args": part.args_as_dict()} for part in response.tool_calls]
            reply: Mapping[str, Any] = {"actions": actions} if actions else {"answer": response.text}
            pasted = f"Here you are:\n```json\n{json.dumps(reply)}\n```"
            result = await agent.resume(result.session_id, {question.id: ToolOutcome(pasted)})
        return result

    def expect_heard(self, what: str, *texts: str) -> None:
        expect(self.api.requests and holds(self.api.requests[-1], *texts), f"The model was not sent {what}.")

    def expect_answer(self, result: AgentRunResult[Any], answer: object) -> None:
        expect(result.output == answer, f"The output was {result.output!r:.200}, not the model's {answer!r}.")
