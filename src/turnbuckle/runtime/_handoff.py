"""The copy-and-paste runtimes: a person carries each step to a model, and brings its reply back."""

from __future__ import annotations

from msgspec.structs import replace

from turnbuckle.config import REDUCED_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.runtime._base import Runtime
from turnbuckle.runtime._hosted import hosted
from turnbuckle.runtime._prompt import compile_prompt
from turnbuckle.turn.context import PreparedTurnContext

_FEATURES = replace(REDUCED_FEATURES, async_execution=True, session_persistence=True, memory_management=True)


class PromptHandoffRuntime(Runtime):
    """Suspends the turn with a prompt for a person to take to a model.

    `id` names the runner whose matrix governs the calls that a reply proposes.
    """

    def __init__(self, id: str) -> None:
        self.id = id

    def capabilities(self) -> RuntimeCapabilityMatrix:
        return _FEATURES

    @hosted
    async def run_turn(self, context: PreparedTurnContext) -> None:
        # One step only: the host acts on the reply, and calls again with the context that follows from it.
        await context.host.request_reply(compile_prompt(context, await context.host.prepare_step()))


def claude() -> PromptHandoffRuntime:
    return PromptHandoffRuntime("claude")


def gemini() -> PromptHandoffRuntime:
    return PromptHandoffRuntime("gemini")
