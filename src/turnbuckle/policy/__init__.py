"""Defines what a call may do and the record that it leaves: matrices, rules and receipts."""

from turnbuckle.policy._action import Action, Decision
from turnbuckle.policy._budget import Budget, BudgetCharge
from turnbuckle.policy._builtin import (
    CANONICAL_CAPABILITIES,
    MODEL_CAPABILITIES,
    default_runner_capability_matrices,
    get_runner_capability_matrix,
    matrix_for,
    undeclared_matrix,
)
from turnbuckle.policy._chain import Verification, from_json_lines, seal, to_json_lines, verify
from turnbuckle.policy._deny import Deny
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._matrix import (
    RunnerCapability,
    RunnerCapabilityMatrix,
    RunnerMetadata,
    RunnerTrustProfile,
    capability_requires_grant,
    capability_supported,
)
from turnbuckle.policy._policy import Policy
from turnbuckle.policy._redact import redact, redact_text
from turnbuckle.policy._review import Review
from turnbuckle.policy._tools import ToolTerms
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt

__all__ = [
    "CANONICAL_CAPABILITIES",
    "MODEL_CAPABILITIES",
    "Action",
    "Budget",
    "BudgetCharge",
    "Decision",
    "Deny",
    "Grant",
    "Policy",
    "Principal",
    "Receipt",
    "Review",
    "RunnerCapability",
    "RunnerCapabilityMatrix",
    "RunnerMetadata",
    "RunnerTrustProfile",
    "ToolTerms",
    "Verification",
    "capability_requires_grant",
    "capability_supported",
    "default_runner_capability_matrices",
    "from_json_lines",
    "get_runner_capability_matrix",
    "matrix_for",
    "redact",
    "redact_text",
    "seal",
    "to_json_lines",
    "undeclared_matrix",
    "verify",
]
