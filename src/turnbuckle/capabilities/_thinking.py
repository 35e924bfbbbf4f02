"""Defines `Thinking`, which sets how much the model reasons. Each wire format translates it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, get_args

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities.abstract import AbstractCapability, Description
from turnbuckle.exceptions import UserError
from turnbuckle.settings import ModelSettings, ThinkingEffort

_LEVELS = get_args(get_args(ThinkingEffort)[1])


@dataclass(eq=False)
class Thinking(AbstractCapability[Any]):
    """Sets `thinking` on each request: a level, True for the provider's usual effort, or False for none."""

    effort: ThinkingEffort = True

    def __post_init__(self) -> None:
        if not isinstance(self.effort, bool) and self.effort not in _LEVELS:
            raise UserError(f"Unknown thinking effort {self.effort!r}. {did_you_mean(self.effort, _LEVELS)}")

    def get_description(self) -> Description:
        return self.description or "Change how long you reason before you answer."

    def get_model_settings(self) -> ModelSettings:
        return {"thinking": self.effort}
