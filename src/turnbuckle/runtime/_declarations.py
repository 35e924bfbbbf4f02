"""What a runtime declares, as JSON, for the tables of the command and the console."""

from __future__ import annotations

from typing import Any

from turnbuckle.config import RuntimeCapability
from turnbuckle.policy import CANONICAL_CAPABILITIES, Policy, RunnerCapabilityMatrix
from turnbuckle.runtime._selection import Selected


def declarations(runtime: Selected) -> dict[str, Any]:
    """Return what a runtime declares.

    Each effect is "free", "ask" (a grant or an approval), "grant" or "-" (never).
    """
    (matrix,) = runtime.matrices(Policy())
    effects = [*CANONICAL_CAPABILITIES, *(entry.name for entry in matrix.capabilities)]
    return {
        "id": runtime.id,
        "features": [feature.value for feature in RuntimeCapability if feature in runtime.available],
        "effects": {effect: _standing(matrix, effect) for effect in effects},
        "other_effects": _standing(matrix, "other"),
        "matrix": Policy(matrices=[matrix]).to_dict()["matrices"][0],  # redacted
    }


def _standing(matrix: RunnerCapabilityMatrix, effect: str) -> str:
    entry = matrix.entry(effect)
    if entry and entry.support == "unsupported":
        return "-"
    if entry and not entry.grant_required:
        return "free"
    is_reviewed = entry and entry.support == "prompt-handoff"
    return "ask" if is_reviewed or matrix.trust.default_grant_posture == "prompt-for-approval" else "grant"
