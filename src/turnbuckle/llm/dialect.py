"""The differences between Chat Completions servers that a reply does not reveal."""

from __future__ import annotations

from typing import Literal, TypedDict

__all__ = ["ChatDialect"]


class ChatDialect(TypedDict, total=False):
    """What one Chat Completions endpoint needs. Whatever is left out follows the provider and model."""

    echo_reasoning: Literal["as_received", "reasoning_content", "reasoning", "never"]
    """The field in which earlier reasoning is sent back."""
    think_tags: Literal["leading", "unopened", "off"]
    """Whether text may begin with `<think>`, or begins inside that tag because the template opened it."""
    null_content: bool
    """False sends `""` as the content of a message that only calls tools."""
    call_ids: Literal["portable", "mistral", "verbatim"]
    """The form of call ids.

    "portable" is up to 40 letters, digits, `_` and `-`. "mistral" is nine letters or digits. "verbatim"
    leaves ids unchanged.
    """
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"]
    stream_usage: bool
    """False leaves out `stream_options`."""
