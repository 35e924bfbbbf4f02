"""Adjusts a request that a provider has refused, until the provider accepts it.

A change is remembered only once the provider has answered the changed request, so a wrong guess has no
lasting effect. What was learned about the model is kept for the life of the process. What was left out of the
history is recorded on the response.
"""

from __future__ import annotations

import warnings
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.llm._failures import Failure
from turnbuckle.llm._history import LEFT_OUT
from turnbuckle.llm._profiles import Overrides
from turnbuckle.llm._providers import Format
from turnbuckle.llm._wire import Wire, has_remote_effects, wire_for
from turnbuckle.messages import MessageList, ModelResponse
from turnbuckle.models import ModelRequestParameters
from turnbuckle.settings import ModelSettings

MAX_REPAIRS = 8
_MAX_ROUTES = 1024


class Route(Struct, frozen=True):
    """One model at one address, as its user set it up."""

    address: str
    format: Format
    provider: str
    model: str
    overrides: Overrides
    may_use_responses: bool
    """Whether Chat Completions was only the default here, and not the user's choice."""

    @property
    def wire(self) -> Wire:
        return wire_for(self.format, self.provider, self.model, learned.get(self, self.overrides))


learned: dict[Route, Overrides] = {}
"""For each route, the user's overrides together with those learned from refusals."""


class Negotiation:
    """One request, and the repairs that have been made to it so far.

    `body` always matches the current `wire` and `messages`. Each repair is made at most once.
    """

    def __init__(
        self,
        route: Route,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        stream: bool,
    ) -> None:
        self.route, self.settings, self.parameters, self.stream = route, settings, parameters, stream
        self.repeatable = not has_remote_effects(parameters)
        """Whether it is safe for the provider to receive this request twice."""
        self._overrides = learned.get(route, route.overrides)
        self.wire = self._wire_with(self._overrides)
        self.messages = self.wire.history.sendable(messages)
        self.body = self.wire.body(self.messages, settings, parameters, stream)
        self.repairs: set[str] = set()
        """The names of the repairs that were made."""
        self._lessons: dict[str, Any] = {}
        self._left_out: set[str] = set()
        if self.messages is not messages and _follows_withholding(messages, self.messages):
            warning = "withheld its last answer, so it is sent a note in place of what it did not answer."
            warnings.warn(f"{route.model} {warning}", TurnbuckleWarning, stacklevel=2)

    def repair(self, failure: Failure) -> bool:
        """Change the request as `failure` calls for, with a warning. False if no change would help."""
        from turnbuckle.llm._repairs import repairs_for

        if len(self.repairs) >= MAX_REPAIRS:
            return False
        for repair in repairs_for(failure, self):
            may_have_acted = not (self.repeatable or repair.nothing_ran)
            if repair.name in self.repairs or may_have_acted:
                continue
            overrides = tuple(dict(self._overrides, **repair.overrides).items())
            wire, messages = self._wire_with(overrides), self.messages
            if repair.leave_out:
                messages = wire.history.without(messages, {len(messages): repair.leave_out})
            body = wire.body(messages, self.settings, self.parameters, self.stream, warn=False)
            if body == self.body:
                continue
            warnings.warn(f"{self.route.model} {repair.warning}", TurnbuckleWarning, stacklevel=2)
            self._overrides, self.wire, self.messages, self.body = overrides, wire, messages, body
            self.repairs.add(repair.name)
            self._left_out |= repair.leave_out
            self._lessons |= repair.overrides if repair.lasting else {}
            return True
        return False

    def note_withheld(self, blames_request: bool) -> None:
        """Note that the provider withheld its answer, so that later requests omit the cause.

        This does not retry.
        """
        from turnbuckle.llm._repairs import causes_of_withholding

        causes = causes_of_withholding(self.messages, blames_request)
        self._left_out.update(map(self.wire.history.key, causes))

    def accepted(self, response: ModelResponse) -> ModelResponse:
        """Keep the changes that led to `response`."""
        route = self.route
        if self._lessons:
            if len(learned) >= _MAX_ROUTES:
                learned.clear()
            learned[route] = tuple(dict(learned.get(route, route.overrides), **self._lessons).items())
        if self._left_out:
            details = {**(response.provider_details or {}), LEFT_OUT: sorted(self._left_out)}
            response = replace(response, provider_details=details)
        return self.wire.restore_defaults(response, self.parameters)

    def _wire_with(self, overrides: Overrides) -> Wire:
        route = self.route
        wire = wire_for(route.format, route.provider, route.model, overrides)
        might_move = route.may_use_responses and wire.profile["tools_need_responses"]
        if might_move and self.parameters.tools and wire.thinks(self.settings):
            return wire_for("responses", route.provider, route.model, overrides)
        return wire


def _follows_withholding(stored: MessageList, sent: MessageList) -> bool:
    """Whether this is the first request that omits the content for which the provider withheld an answer."""
    last = stored[-2] if len(stored) > 2 else None
    was_withheld = isinstance(last, ModelResponse) and last.finish_reason == "content_filter"
    return was_withheld and sent[-3] != stored[-3]
