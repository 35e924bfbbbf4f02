"""The table of which settings and inputs each model supports.

A model's name gives its family and version. Every row of that family that fits then applies, in order. A
row holds from its version on, so a model that is newer than this table gets its family's newest rules.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, cast, get_type_hints

import msgspec

from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import UserError
from turnbuckle.llm._encoding import EFFORTS
from turnbuckle.llm.profile import ModelProfile
from turnbuckle.settings import ModelSettings

Overrides: TypeAlias = tuple[tuple[str, Any], ...]
"""Items of a `ModelProfile` and of a `ChatDialect`, in a form that can be hashed."""


class Row(NamedTuple):
    since: tuple[int, int]
    name: str
    """A pattern to find in the model's name."""
    facts: ModelProfile


_ANY_VERSION, _NEWEST = (0, 0), (99, 0)
_WEB_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")

_DEFAULTS: ModelProfile = {
    "thinking": "effort",
    "efforts": ("low", "medium", "high"),
    "thinks_by_default": False,
    "thinking_off": True,
    "forced_tools": "always",
    "sampling": "always",
    "temperature_with_top_p": True,
    "unsupported_settings": (),
    "media_types": ("*",),
    "max_image_bytes": None,
    "default_max_tokens": 16_384,
    "strict_schemas": True,
    "drop_stale_thinking": False,
    "mixed_tools": True,
    "tools_need_responses": False,
    "encrypted_reasoning": "always",
    "reasoning_summaries": False,
    "instructions_as_message": False,
}
_NO_THINKING: ModelProfile = {"thinking": "none", "thinks_by_default": False, "encrypted_reasoning": "never"}
_ALWAYS_THINKS: ModelProfile = {"thinking": "effort", "thinks_by_default": True, "thinking_off": False}
_OPENAI: ModelProfile = {"sampling": "without_thinking", "reasoning_summaries": True}
_OPENAI_FILES: ModelProfile = {"media_types": (*_WEB_IMAGES, "audio/*", "application/*")}
_MESSAGES: ModelProfile = {
    "thinking": "budget",
    "efforts": ("minimal", "low", "medium", "high", "xhigh"),
    "forced_tools": "without_thinking",
    "sampling": "without_thinking",
    "media_types": (*_WEB_IMAGES, "application/pdf"),
}
# A deployment's name need not reveal its model, and a model that does not think refuses a request for
# encrypted reasoning.
_AZURE: ModelProfile = {**_OPENAI, "encrypted_reasoning": "with_thinking"}

_FAMILIES: dict[str, list[Row]] = {
    "claude": [
        Row(_ANY_VERSION, "", {**_MESSAGES, "max_image_bytes": 10 * 2**20 * 3 // 4}),  # 10 MB as base64
        Row(_ANY_VERSION, "", {"thinking": "none", "default_max_tokens": 4096, "strict_schemas": False}),
        # Before 4.5, the prompt and the output limit together must fit the window, so the limit is low.
        Row((3, 7), "", {"thinking": "budget", "default_max_tokens": 16_384}),
        Row((4, 1), "", {"strict_schemas": True, "temperature_with_top_p": False}),
        Row((4, 5), "", {"default_max_tokens": 64_000}),
        Row((4, 6), "", {"thinking": "effort", "efforts": ("low", "medium", "high", "max")}),
        Row((4, 6), "", {"forced_tools": "always", "default_max_tokens": 128_000}),
        Row((4, 7), "", {"efforts": ("low", "medium", "high", "xhigh", "max"), "sampling": "never"}),
        Row((5, 0), "", {"thinks_by_default": True}),
        Row((5, 0), "fable|mythos", {"thinking_off": False}),
        Row((5, 1), "fable|mythos", {"forced_tools": "never"}),
        Row((5, 5), "", {"thinking_off": False, "forced_tools": "never"}),
        Row((5, 5), "sonnet", {"thinking_off": "between_tools"}),
        Row((5, 5), "haiku", {"thinking_off": True, "forced_tools": "always"}),
    ],
    "gpt": [
        Row(_ANY_VERSION, "", {**_OPENAI, **_OPENAI_FILES, **_NO_THINKING}),
        Row((5, 0), "", {**_ALWAYS_THINKS, "encrypted_reasoning": "always"}),
        Row((5, 0), "", {"efforts": ("minimal", "low", "medium", "high")}),
        Row((5, 1), "", {"efforts": ("low", "medium", "high")}),
        Row((5, 1), "", {"thinks_by_default": False, "thinking_off": True}),
        Row((5, 2), "", {"efforts": ("low", "medium", "high", "xhigh")}),
        Row((5, 4), "", {"tools_need_responses": True}),
        Row((5, 5), "", {"thinks_by_default": True}),
        Row((6, 0), "", {"thinking_off": False}),
        Row((6, 0), "gpt-6-sol|terra|luna", {"thinking_off": True}),
        Row((6, 2), "", {"instructions_as_message": True}),
        Row((5, 0), r"gpt-5(\.1)?-codex", {**_ALWAYS_THINKS, "efforts": ("low", "medium", "high")}),
        Row((5, 0), r"\d-pro\b", {**_ALWAYS_THINKS, "efforts": ("high",)}),
        Row((5, 2), r"\d-pro\b", {"efforts": ("medium", "high", "xhigh")}),
        Row((5, 0), "gpt-5-chat", _NO_THINKING),
        Row((5, 1), r"\d-chat", {**_ALWAYS_THINKS, "efforts": ("medium",)}),
    ],
    "o": [Row(_ANY_VERSION, "", {**_OPENAI, **_OPENAI_FILES, **_ALWAYS_THINKS})],
    "grok": [
        Row(_ANY_VERSION, "", _ALWAYS_THINKS),
        Row(_ANY_VERSION, r"grok-(3|code|4(-|$|\.20))", {"efforts": ()}),
        Row(_ANY_VERSION, "grok-3-mini", {"efforts": ("low", "high")}),
        Row(_ANY_VERSION, r"grok-4\.3", {"thinking_off": True}),
        Row(_ANY_VERSION, "non-reasoning", _NO_THINKING),
    ],
    "gemini": [
        Row(_ANY_VERSION, "", {"thinking": "none", "mixed_tools": False}),
        Row((2, 5), "", {"thinking": "budget", "efforts": ("minimal", "low", "medium", "high", "xhigh")}),
        Row((2, 5), r"-pro\b", {"thinking_off": False}),
        Row((2, 5), "-image|-tts", {"thinking": "none"}),
        Row((3, 0), "", {**_ALWAYS_THINKS, "efforts": ("low", "medium", "high"), "mixed_tools": True}),
        Row((3, 0), "gemini-3-pro", {"efforts": ("low", "high")}),
        Row((3, 0), r"gemini-3(\.[1-6])?-flash", {"efforts": ("minimal", "low", "medium", "high")}),
        Row((3, 0), "flash.*-image", {"efforts": ("minimal", "high")}),
        Row((3, 0), "nano-banana", {"efforts": ("minimal", "medium", "high")}),
    ],
    "gemma": [
        Row(_ANY_VERSION, "", {"thinking": "none"}),
        Row((4, 0), "", {"thinking": "effort", "efforts": ("minimal", "high"), "thinking_off": False}),
    ],
    "deepseek": [Row((4, 0), "", {"thinks_by_default": True, "forced_tools": "without_thinking"})],
}

# The start of each family's names, with the major and the minor version. A name with no version, such as
# "gemini-flash-latest", is taken for the newest. Azure writes GPT-3.5 as "gpt-35".
_NAMES = {
    "claude": r"claude-(?:(?:[a-z]+-)?(\d+)(?:[-.](\d\d?)(?!\d))?)?",
    "gpt": r"(?:chat)?gpt-(1\d|\d)\.?(\d+)?",
    "o": r"o(\d)()",
    "grok": r"grok()()",
    "gemini": r"gemini-(?:(\d+)(?:\.(\d+))?)?",
    "gemma": r"gemma-?(\d+)()",
    "deepseek": r"deepseek-(?:v(\d+)|reasoner|flash)()",
}
_RESELLERS = ("openrouter", "ollama", "lmstudio", "vllm", "unknown")
# A server that translates another maker's API has its own names for efforts and limits. Only these keys still
# apply there.
_TRUE_EVERYWHERE = ("thinks_by_default", "thinking_off", "forced_tools", "media_types", "max_image_bytes")


def profile_for(format: str, provider: str, model: str, overrides: Mapping[str, Any]) -> ModelProfile:
    """Return the model's profile, with every key filled in."""
    name = model.lower()
    family, version = _identify(format, name)
    facts: dict[str, Any] = {}
    for row in _FAMILIES.get(family, ()):
        if version >= row.since and re.search(row.name, name):
            facts |= row.facts
    if format in ("chat", "responses"):
        is_resold = provider in _RESELLERS or "/" in name
        if is_resold or family not in ("gpt", "o", "grok"):
            facts = {key: facts[key] for key in _TRUE_EVERYWHERE if key in facts}
    base = _MESSAGES if format == "anthropic" else _AZURE if provider == "azure" and not family else {}
    chosen = {key: value for key, value in overrides.items() if key in _DEFAULTS}
    return cast("ModelProfile", {**_DEFAULTS, **base, **facts, **chosen})


def _identify(format: str, name: str) -> tuple[str, tuple[int, int]]:
    if format == "anthropic":
        families, start = ["claude"], ""
    elif format == "gemini":
        families, start = ["gemini", "gemma"], ""
    else:
        # Many open models have another family's name inside their own, so here the family's name must come
        # first.
        families, start = [family for family in _NAMES if family != "gemma"], r"^(?:ft:|.*/|(?:[a-z]+\.)+)?"
    for family in families:
        if family in name and (match := re.search(start + _NAMES[family], name)):
            return family, (int(match[1]), int(match[2] or 0)) if match[1] else _NEWEST
    return "gemini" if format == "gemini" else "", _NEWEST


def checked_profile(profile: ModelProfile) -> Overrides:
    """Validate a user's profile and return it as overrides. Raises a `UserError` that says what is wrong."""
    if not isinstance(profile, Mapping):
        raise UserError(f"profile= takes a dict, such as {{'forced_tools': 'never'}}, not {profile!r:.80}.")
    hints = get_type_hints(ModelProfile)
    checked: dict[str, Any] = {}
    for key, value in profile.items():
        if key not in hints:
            raise UserError(f"Unknown profile key {key!r}. {did_you_mean(key, hints)}")
        try:
            converted = msgspec.convert(value, hints[key])
        except msgspec.ValidationError:
            wanted = re.sub(r"(typing|collections\.abc)\.", "", repr(hints[key]))
            raise UserError(f"The profile key {key!r} takes {wanted}, not {value!r:.80}.") from None
        checked[key] = tuple(converted) if isinstance(converted, list) else converted
    for setting in checked.get("unsupported_settings", ()):
        if setting not in (known := ModelSettings.__optional_keys__):
            raise UserError(f"Unknown setting {setting!r} in the profile. {did_you_mean(setting, known)}")
    if checked.get("default_max_tokens", 1) < 1:
        raise UserError("The profile key 'default_max_tokens' must be at least 1.")
    if "efforts" in checked:
        checked["efforts"] = tuple(effort for effort in (*EFFORTS, "max") if effort in checked["efforts"])
    return tuple(checked.items())
