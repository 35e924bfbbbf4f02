"""Describes which settings and inputs a model supports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict

__all__ = ["ModelProfile"]


class ModelProfile(TypedDict, total=False):
    """What one model supports. Keys that you leave out come from a built-in table, by the model's name."""

    thinking: Literal["effort", "budget", "none"]
    """Whether thinking is set by an effort or by a budget of tokens, or the model does not think."""
    efforts: Sequence[Literal["minimal", "low", "medium", "high", "xhigh", "max"]]
    """The thinking efforts that the model accepts. If there are none, the model is never asked to think."""
    thinks_by_default: bool
    thinking_off: bool | Literal["between_tools"]
    """Whether thinking can be turned off. Claude Sonnet 5.5 has its own word for that."""
    forced_tools: Literal["always", "without_thinking", "never"]
    """When a request may require a tool call."""
    sampling: Literal["always", "without_thinking", "never"]
    """When a request may set `temperature`, `top_p`, `top_k`, the penalties or `logit_bias`."""
    temperature_with_top_p: bool
    unsupported_settings: Sequence[str]
    """Other `ModelSettings` to leave out, with a warning."""
    media_types: Sequence[str]
    """The files that the model reads, as patterns such as `image/*`. The format must take them too."""
    max_image_bytes: int | None
    default_max_tokens: int
    """The output limit to send when the settings have none. Anthropic's format requires one."""
    strict_schemas: bool
    """Whether Claude can enforce a schema."""
    drop_stale_thinking: bool
    """If true, Anthropic drops thinking that predates a change of tools or instructions.

    Otherwise it refuses the request.
    """
    mixed_tools: bool
    """Whether Gemini takes function tools beside its own tools or native structured output."""
    tools_need_responses: bool
    """Whether Chat Completions refuses tools while the model thinks."""
    encrypted_reasoning: Literal["always", "with_thinking", "never"]
    """When a Responses request asks for the reasoning that the next request sends back."""
    reasoning_summaries: bool
    instructions_as_message: bool
    """If true, a Responses request sends the instructions as its first message.

    Some models would not cache them otherwise.
    """
