"""Settings for a model request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import UserError

__all__ = ["ModelSettings", "ThinkingEffort"]

ThinkingEffort = bool | Literal["minimal", "low", "medium", "high", "xhigh"]


class ModelSettings(TypedDict, total=False):
    """Settings that mean the same on every provider.

    An unsupported one gives an `UnsupportedSettingWarning`.
    """

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[str, int]
    stop_sequences: Sequence[str]
    parallel_tool_calls: bool
    tool_choice: Literal["auto", "none", "required"]
    thinking: ThinkingEffort
    cache: bool
    """Mark the prompt for caching where the provider needs to be told. On by default."""
    service_tier: str
    timeout: float
    """The time limit for one request in seconds, including its retries."""
    max_retries: int
    extra_headers: Mapping[str, str]
    extra_body: Mapping[str, Any]
    """Merged into the request body unchanged, for options that only one provider has."""


_OUR_OWN: dict[str, type] = {"max_retries": int, "extra_headers": Mapping, "extra_body": Mapping}
"""Settings that no provider sees, and so none can refuse."""


def merge_settings(*layers: Mapping[str, Any] | None) -> ModelSettings:
    """Merge settings, with later layers winning.

    `extra_body` and `extra_headers` merge by key. Unknown names are refused.
    """
    merged: Any = {}
    for layer in layers:
        if not layer:
            continue
        if not isinstance(layer, Mapping):
            raise UserError(
                f"Model settings are a dict, not {layer!r:.80}. "
                "For settings that vary, return a function from a capability's get_model_settings."
            )
        for name, value in layer.items():
            if name not in ModelSettings.__optional_keys__:
                raise UserError(
                    f"Unknown model setting {name!r}. {did_you_mean(name, ModelSettings.__optional_keys__)} "
                    "A provider's own settings go in 'extra_body'."
                )
            if name in _OUR_OWN:
                if value is None:
                    continue
                if not isinstance(value, _OUR_OWN[name]):
                    wanted = _OUR_OWN[name].__name__
                    raise UserError(f"The model setting {name!r} takes {wanted}, not {type(value).__name__}.")
            if name == "stop_sequences" and isinstance(value, str):  # only OpenAI accepts a bare string
                merged[name] = [value]
                continue
            merged[name] = {**merged.get(name, {}), **value} if name.startswith("extra_") else value
    settings: ModelSettings = merged
    return settings
