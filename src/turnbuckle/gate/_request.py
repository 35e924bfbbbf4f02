"""What the gate is asked about, and the values that it answers with."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeAlias

from turnbuckle._record import Record
from turnbuckle._text import canonical_json, to_plain
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import PendingCall

if TYPE_CHECKING:
    from turnbuckle.tools import Tool


class CallRequest(Record, frozen=True, kw_only=True):
    """One attempt at a call, with the arguments that the tool would really be given."""

    tool_name: str
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    args: dict[str, Any] = {}
    """The arguments as JSON, for the journal."""
    digest: str = ""
    """A digest of the tool's name and arguments."""
    values: Any = None
    """The validated arguments, which rules test."""
    sent: Mapping[str, Any] | None = None
    """The arguments as the caller sent them, before defaults and hooks. None if they are `args`."""
    targets_name_the_tool: bool = False
    """True if the targets only identify the tool for grants, and do not say what the call acts on."""
    folder: str | None = None
    """The directory in which the call's shell command starts, if that is known."""
    requires_approval: bool = False
    brings_grant: bool = False
    idempotent: bool = False
    safe_to_repeat: bool = False
    once: bool = False
    untrusted: bool = False

    @classmethod
    def of(
        cls, tool: Tool | ForeignTool, args: Mapping[str, Any], sent: Mapping[str, Any] | None = None
    ) -> CallRequest:
        """Describe a call of `tool` with validated arguments. Its target function may raise anything."""
        terms = tool.terms if isinstance(tool, ForeignTool) else tool
        return cls(
            tool_name=tool.name,
            effects=tool.effects,
            targets=tool.targets(args),
            args=to_plain(args),
            digest=digest_of(tool.name, args),
            values=args if isinstance(tool, ForeignTool) else tool.as_in_schema(args),
            sent=sent,
            targets_name_the_tool=isinstance(tool, ForeignTool) and tool.is_unmapped_mcp,
            folder=tool.folder,
            requires_approval=terms.requires_approval,
            brings_grant=not isinstance(tool, ForeignTool) and tool.brings_grant,
            idempotent=tool.idempotent,
            safe_to_repeat=not isinstance(tool, ForeignTool) and tool.safe_to_repeat,
            once=terms.once,
            untrusted=tool.untrusted,
        )

    def is_same_as(self, record: Intent | PendingCall) -> bool:
        """Whether `record` is about this same call.

        Equal arguments are not enough, since targets or effects may differ.
        """
        return (record.digest, record.targets, record.effects) == (self.digest, self.targets, self.effects)


def digest_of(tool_name: str, args: Mapping[str, Any]) -> str:
    return sha256(canonical_json([tool_name, args])).hexdigest()


class Admitted(Record, frozen=True):
    """The intent is committed. Run the tool now, once, and then report how it ended."""

    intent: Intent
    idempotency_key: str
    approved: bool
    """Whether someone has approved this call, at this attempt or an earlier one."""
    values: dict[str, Any] = {}
    """`args` as the tool's function takes them. Only a `GateSession` sets this."""

    @staticmethod
    def id_of(intent: Intent) -> str:
        return f"{intent.tool_call_id}.{intent.attempt}"

    @property
    def id(self) -> str:
        """The id to pass to `report` for this attempt."""
        return self.id_of(self.intent)

    @property
    def args(self) -> dict[str, Any]:
        """The arguments that were admitted, as JSON. An approver may have changed them."""
        return self.intent.args


class Denied(Record, frozen=True):
    """A rule or a person refused the call, or its question expired."""

    reason: str
    by_policy: bool = False


NOT_RUN_AGAIN = "It may have taken effect, and was not run again."
"""How a denial's reason begins when a person has declined to repeat an attempt that was cut off."""


class Waiting(Record, frozen=True):
    """The call has not run, and waits for the answers to these questions."""

    questions: tuple[PendingCall, ...]


class Reported(Record, frozen=True):
    """Someone has said what the call's result is, so the tool does not run."""

    value: Any
    failed: bool = False


class Unknown(Record, frozen=True):
    """An attempt started in a process that has ended, its result is lost, and it is not run again."""

    refusal: str | None = None
    """The message of the person who declined to repeat the call, if anyone was asked."""


Admission: TypeAlias = Admitted | Denied | Waiting | Reported
