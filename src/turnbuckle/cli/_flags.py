"""The options that `run`, `chat` and `resume` share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from cyclopts import Parameter, validators
from msgspec import structs

from turnbuckle.cli._options import ModelOption, RuntimeOption, StoreOption
from turnbuckle.cli._people import NOBODY, Who
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import UsageLimits

OVERRIDES = "command.overrides"
"""The session value that holds the model, runtime and limits, so that `resume` uses the same."""

Limit = Annotated[int | None, Parameter(validator=validators.Number(gte=0), group="Limits on each turn")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TurnFlags:
    model: ModelOption = None
    runtime: RuntimeOption = None
    store: StoreOption = None
    json: Annotated[bool, Parameter(help="Print the result as JSON, and ask nothing.")] = False
    live: Annotated[bool, Parameter(help="Stream text and show tool calls, also in a pipe.")] = False
    no_input: Annotated[bool, Parameter(help="Never ask at the terminal: exit with 3 instead.")] = False
    unattended: Annotated[bool, Parameter(help="Deny each call that would ask, and carry on.")] = False
    who: Who = NOBODY
    request_limit: Annotated[Limit, Parameter(help="Model requests. By default the agent's, or 50.")] = None
    tool_calls_limit: Annotated[Limit, Parameter(help="Tool calls.")] = None
    input_tokens_limit: Annotated[Limit, Parameter(help="Tokens sent to the model.")] = None
    output_tokens_limit: Annotated[Limit, Parameter(help="Tokens that the model writes.")] = None
    total_tokens_limit: Annotated[Limit, Parameter(help="Tokens of both kinds.")] = None

    @property
    def overrides(self) -> dict[str, str]:
        """The model and runtime that replace the agent's own when it is loaded."""
        return {name: value for name, value in (("model", self.model), ("runtime", self.runtime)) if value}

    @property
    def kept(self) -> dict[str, Any]:
        """The values to store in the session under `OVERRIDES`."""
        return {**self.overrides, **self._limits}

    def after(self, state: SessionState) -> Self:
        """Return these flags, with any that are unset filled in from those that the session stored."""
        return self.changed(state.builtin_values.get(OVERRIDES, {}) | self.kept)

    def changed(self, values: dict[str, Any]) -> Self:
        return replace(self, **values)

    def limits_over(self, agents: UsageLimits | None) -> UsageLimits:
        return structs.replace(agents or UsageLimits(), **self._limits)

    @property
    def _limits(self) -> dict[str, int]:
        return {
            name: limit
            for name in UsageLimits.__struct_fields__
            if (limit := getattr(self, name)) is not None
        }


NO_FLAGS = TurnFlags()
