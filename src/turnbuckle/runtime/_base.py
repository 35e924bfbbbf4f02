"""What a runtime may declare about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from turnbuckle.config import REDUCED_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.policy import RunnerCapabilityMatrix
from turnbuckle.turn.context import ModelReference, PreparedTurnContext, RuntimeMode
from turnbuckle.turn.definitions import ToolDefinition


class Runtime(ABC):
    """A base class for runtimes.

    Any object with `run_turn` also works, and gets these defaults for the rest.
    """

    id: str
    """The runtime's name in results and receipts. It defaults to the class's name."""
    uses_host_model: bool = False
    """Whether the runtime calls `host.request_model`.

    If so, a missing model is reported before the turn starts.
    """
    text_only: bool = False
    """Whether the runtime is unable to call the host's tools, whatever features it reports."""

    @abstractmethod
    async def run_turn(self, context: PreparedTurnContext) -> Any:
        """Return the output of the host's `End`, or the text of an answer that the host has not seen."""

    def capabilities(self) -> RuntimeCapabilityMatrix:
        return REDUCED_FEATURES

    def effects(self) -> RunnerCapabilityMatrix | None:
        """Return the effects that the runtime may have.

        None means the built-in matrix for `id`, or else low trust.
        """
        return None

    def unavailable(self, metadata: Mapping[str, Any]) -> str | None:
        """Return why the runtime cannot start here and the fix, or None. It is called before each turn."""
        return None

    def check_model(self, model: ModelReference) -> None:
        """Raise `UserError` for a model that the runtime cannot use."""
        return

    def check_tools(self, tools: Sequence[ToolDefinition]) -> None:
        """Raise `UserError` for a tool that the runtime cannot offer.

        Called before the turn, with deferred tools too.
        """
        return

    def get_supported_modes(self) -> list[RuntimeMode]:
        return list(RuntimeMode)

    def supports_runtime_mode(self, mode: RuntimeMode) -> bool:
        return mode in self.get_supported_modes()
