"""The native runtime."""

from __future__ import annotations

from typing import Any

from turnbuckle.config import NATIVE_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.runtime._base import Runtime
from turnbuckle.runtime._hosted import hosted
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.nodes import End, ModelRequestNode, NodeResult


class NativeRuntime(Runtime):
    """Asks the model, runs its calls, and repeats, with each step open to the node hooks."""

    id = "native"
    uses_host_model = True

    def capabilities(self) -> RuntimeCapabilityMatrix:
        return NATIVE_FEATURES

    @hosted
    async def run_turn(self, context: PreparedTurnContext) -> Any:
        host = context.host
        node: NodeResult = ModelRequestNode(host.last_request)
        while not isinstance(node, End):
            node = await host.advance(node)
        return node.output
