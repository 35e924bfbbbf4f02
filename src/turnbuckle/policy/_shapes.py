"""The keys of a policy and their types. The checks on files and the JSON Schema are made of these."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any, Literal, Required, TypeAlias, TypedDict

from turnbuckle.policy._budget import Over, Per, Period

Number: TypeAlias = int | float | str

Tests = TypedDict(
    "Tests",
    {
        "min": Number,
        "max": Number,
        "in": Any,
        "not_in": Any,
        "matches": Sequence[str],
        "not_matches": Sequence[str],
        "from_user": bool,
    },
    total=False,
)


class GrantEntry(TypedDict, total=False):
    effect: Required[str]
    targets: Sequence[str]
    exclude: Sequence[str]
    when: Mapping[str, Tests]
    after_untrusted: bool
    expires_at: str | datetime | date
    max_uses: int
    session_id: str
    reason: str
    id: str


class DenyEntry(TypedDict, total=False):
    effect: Required[str]
    when: Mapping[str, Tests]
    reason: str


class ReviewEntry(TypedDict, total=False):
    effect: Required[str]
    when: Mapping[str, Tests]
    roles: Sequence[str]
    approvers: int


class BudgetEntry(TypedDict, total=False):
    effect: Required[str]
    limit: Required[Number]
    sum: str
    per: Per
    period: Period
    timezone: str
    over: Over
    id: str


class PolicyEntry(TypedDict, total=False):
    grants: Sequence[GrantEntry] | None
    deny: str | Sequence[str | DenyEntry]
    reviews: Sequence[ReviewEntry]
    budgets: Sequence[BudgetEntry]
    untrusted: Literal["allow", "ask"]
    distrust: Sequence[str]
    mode: Literal["enforce", "observe"]
    strict: bool
    approval_ttl: float | None
    matrices: Sequence[Mapping[str, Any]] | None


class ToolTermsEntry(TypedDict, total=False):
    effects: Required[Sequence[str]]
    target: Sequence[str]
    requires_approval: bool
    idempotent: bool
    once: bool
    untrusted: bool


class PolicyFile(PolicyEntry, total=False):
    tools: Mapping[str, ToolTermsEntry]
