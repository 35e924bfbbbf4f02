"""A complete runtime, to copy as the start of your own."""

from __future__ import annotations

from typing import Any

from turnbuckle.runtime import PreparedTurnContext, Runtime, hosted

__all__ = ["PluginHarnessRuntime"]


class PluginHarnessRuntime(Runtime):
    """An example runtime with the reduced set of features.

    The host supplies hooks, approvals and receipts.
    """

    id = "plugin-harness"
    uses_host_model = True

    @hosted
    async def run_turn(self, context: PreparedTurnContext) -> Any:
        while True:
            await context.host.request_model()
            if end := await context.host.respond():
                return end.output
