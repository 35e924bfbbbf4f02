"""What the suite found."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from turnbuckle._record import Record
from turnbuckle._text import to_plain

Status: TypeAlias = Literal["passed", "failed", "refused", "not applicable", "not run"]


class ProbeResult(Record, frozen=True):
    probe: str
    status: Status
    """"refused" is a feature that the runtime does not declare, and that was rightly refused before the turn.

    "not run" is a probe that applies, but whose extra is not installed.
    """
    detail: str
    seconds: float


class ConformanceReport(Record, frozen=True):
    runtime: str
    results: tuple[ProbeResult, ...]

    @property
    def ok(self) -> bool:
        """Whether every probe that applies was run, and none failed."""
        return not (self.probes("failed") or self.probes("not run"))

    def probes(self, status: Status) -> list[str]:
        """Return the names of the probes that ended with this status."""
        return [result.probe for result in self.results if result.status == status]

    def to_dict(self) -> dict[str, Any]:
        return {"runtime": self.runtime, "ok": self.ok, "results": to_plain(self.results)}

    def __str__(self) -> str:
        lines = (f"  {r.probe:<20} {r.status:<15} {r.detail}".rstrip() for r in self.results)
        return "\n".join([f"{self.runtime}: {'conforms' if self.ok else 'is not proven'}", *lines])
