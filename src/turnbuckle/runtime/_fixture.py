"""The fixture runtime, for contract tests."""

from __future__ import annotations

from typing import Any

from turnbuckle.models.test import TestModel
from turnbuckle.runtime._base import Runtime
from turnbuckle.runtime._hosted import hosted
from turnbuckle.turn.context import PreparedTurnContext


class FixtureRuntime(Runtime):
    """A test runtime that calls each tool once, then answers.

    It uses no model, and its matrix allows nothing.
    """

    id = "fixture"

    @hosted
    async def run_turn(self, context: PreparedTurnContext) -> Any:
        host, model = context.host, TestModel()
        while True:
            step = await host.prepare_step()
            await host.record_response(await model.request(host.messages, {}, step))
            if end := await host.respond():
                return end.output
