"""The built-in matrices, as a table. Each is built when it is first asked for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.policy._matrix import (
    Level,
    Mode,
    Posture,
    RunnerCapability,
    RunnerCapabilityMatrix,
    RunnerMetadata,
    RunnerTrustProfile,
    Support,
)

CANONICAL_CAPABILITIES = (
    "file.read",
    "file.write",
    "shell.execute",
    "network.access",
    "memory.read",
    "memory.write",
    "review.comment",
    "result.structured",
)
MODEL_CAPABILITIES = (
    "model.chat",
    "model.streaming",
    "model.tool_calls",
    "model.structured_output",
    "model.usage_metadata",
)
_HARMLESS = ("file.read", "memory.read", "result.structured", "model.usage_metadata")
"""These need no grant on a runner that has them at all."""


class _Family(Record, frozen=True):
    mode: Mode
    level: Level
    posture: Posture
    boundary: str
    support: Mapping[str, Support]
    """The runner's support for each effect.

    Unlisted canonical effects are unsupported, except structured results.
    """
    adapter: str | None = None
    adapter_version: str = "preview"


_LIVE = _Family(
    "live",
    "medium",
    "prompt-for-approval",
    "Reads freely. Each side effect passes the gate and needs a grant or an approval.",
    dict.fromkeys(CANONICAL_CAPABILITIES, "supported"),
)
_CLAUDE = _Family(
    "prompt-handoff",
    "medium",
    "deny-by-default",
    "Works from a prompt, with no shell or network. Its side effects come back for review.",
    dict.fromkeys(
        ("file.read", "file.write", "memory.read", "memory.write", "review.comment"), "prompt-handoff"
    ),
)
_GEMINI = _Family(
    "prompt-handoff",
    "low",
    "deny-by-default",
    "Works from a prompt, and only reads and comments.",
    dict.fromkeys(("file.read", "memory.read", "review.comment"), "prompt-handoff"),
)
_FIXTURE = _Family(
    "fixture",
    "high",
    "allow-with-receipt",
    "A deterministic stand-in for tests. It adds no authority.",
    {},
    adapter_version="0.1.0",
)
_PROVIDER = _Family(
    "live",
    "medium",
    "prompt-for-approval",
    "Answers model requests and may reach the network. It has no files, shell or memory of ours.",
    dict.fromkeys(("network.access", *MODEL_CAPABILITIES), "supported"),
    adapter="provider-runtime",
    adapter_version="0.1.0",
)

_RUNNERS = {
    "native": ("Turnbuckle's own loop", _LIVE),
    "claude-code": ("Claude Code", _LIVE),
    "codex": ("Codex", _LIVE),
    "gemini-cli": ("Gemini CLI", _LIVE),
    "claude": ("Claude, by prompt handoff", _CLAUDE),
    "gemini": ("Gemini, by prompt handoff", _GEMINI),
    "fixture": ("Test fixture", _FIXTURE),
    "provider_openai": ("OpenAI", _PROVIDER),
    "provider_openai_responses": ("OpenAI Responses", _PROVIDER),
    "provider_openai_chat": ("OpenAI Chat Completions", _PROVIDER),
    "provider_anthropic": ("Anthropic", _PROVIDER),
    "provider_anthropic_messages": ("Anthropic Messages", _PROVIDER),
    "provider_gemini": ("Gemini API", _PROVIDER),
    "provider_local_openai_compatible": ("OpenAI-compatible local server", _PROVIDER),
    "provider_local_ollama": ("Ollama", _PROVIDER),
    "provider_local_lm_studio": ("LM Studio", _PROVIDER),
    "provider_local_vllm": ("vLLM", _PROVIDER),
}


@lru_cache(maxsize=256)
def matrix_for(runner_id: str) -> RunnerCapabilityMatrix:
    """The runner's built-in matrix or, if it has none, its `undeclared_matrix`."""
    if runner_id not in _RUNNERS:
        return undeclared_matrix(runner_id)
    name, family = _RUNNERS[runner_id]
    support: dict[str, Support] = dict.fromkeys(CANONICAL_CAPABILITIES, "unsupported")
    support.update(family.support)
    support["result.structured"] = "supported"
    return RunnerCapabilityMatrix(
        runner=RunnerMetadata(
            id=runner_id,
            name=name,
            adapter=family.adapter or runner_id,
            adapter_version=family.adapter_version,
            mode=family.mode,
            capabilities=[effect for effect, how in support.items() if how != "unsupported"],
        ),
        trust=RunnerTrustProfile(
            level=family.level,
            boundary=family.boundary,
            default_grant_posture=family.posture,
            requires_receipts=family.mode != "fixture",
        ),
        capabilities=[
            RunnerCapability(effect, how, grant_required=how == "unsupported" or effect not in _HARMLESS)
            for effect, how in support.items()
        ],
        policy_notes="An effect that is not listed needs a grant. No grant allows an unsupported one.",
    )


def undeclared_matrix(runner_id: str) -> RunnerCapabilityMatrix:
    """The matrix of a runner that declares none: low trust, and a grant or an approval for every effect."""
    return RunnerCapabilityMatrix(
        runner=RunnerMetadata(id=runner_id, name=runner_id, adapter=runner_id, mode="live"),
        trust=RunnerTrustProfile(
            level="low",
            boundary="It declares no matrix, so every effect needs a grant or an approval.",
            default_grant_posture="prompt-for-approval",
        ),
    )


def default_runner_capability_matrices() -> dict[str, RunnerCapabilityMatrix]:
    """Every built-in matrix, by runner id."""
    return {runner_id: matrix_for(runner_id) for runner_id in _RUNNERS}


def get_runner_capability_matrix(runner_id: str) -> RunnerCapabilityMatrix:
    """One built-in matrix. Raises `KeyError`, naming the known ids, for any other id."""
    if runner_id not in _RUNNERS:
        hint = did_you_mean(runner_id, _RUNNERS)
        known = "" if hint.startswith("Choose") else f" Known runners: {', '.join(sorted(_RUNNERS))}."
        raise KeyError(f"No built-in matrix for the runner {runner_id!r}. {hint}{known}")
    return matrix_for(runner_id)
