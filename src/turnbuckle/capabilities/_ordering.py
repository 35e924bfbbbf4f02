"""Sorts capabilities by the orderings that they declare."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError

if TYPE_CHECKING:
    from turnbuckle.capabilities.abstract import AbstractCapability, Contribution

    Reference = type[AbstractCapability[Any]] | AbstractCapability[Any]
else:
    Reference = object  # so that help() can read the signature; the base class imports this module

_RANKS = {"outermost": 0, None: 1, "innermost": 2}


class CapabilityOrdering(Record, frozen=True):
    """Where a capability goes among the others. Without one, it stays where it was listed."""

    position: Literal["outermost", "innermost"] | None = None
    wraps: Sequence[Reference] = ()
    """Capability types or instances that this one goes before, if the agent has them."""
    wrapped_by: Sequence[Reference] = ()
    requires: Sequence[Reference] = ()
    """Capabilities that the agent must also have, in any position."""

    def __post_init__(self) -> None:
        if self.position not in _RANKS:
            raise UserError(f"position is 'outermost', 'innermost' or None, not {self.position!r}.")


def in_order(parts: list[Contribution]) -> list[Contribution]:
    """Sort the parts, outermost first. They keep their listed order wherever their orderings allow."""
    everything = [source for part in parts for source in part.sources]
    if not _orderings(everything):
        return parts
    for part in parts:
        for needed in (reference for ordering in _orderings(part.sources) for reference in ordering.requires):
            if not _names_any([needed], everything):
                name = (needed if isinstance(needed, type) else type(needed)).__name__
                raise UserError(f"The capability {part.name} requires {name}. Add that to capabilities=.")
    waiting = {
        index: {other for other, outer in enumerate(parts) if _encloses(outer, part)}
        for index, part in enumerate(parts)
    }
    ordered = []
    while waiting:
        ready = next((index for index, outers in waiting.items() if outers.isdisjoint(waiting)), None)
        if ready is None:
            names = ", ".join(parts[index].name for index in waiting)
            raise UserError(f"The orderings among {names} contradict each other. Drop one constraint.")
        ordered.append(parts[ready])
        del waiting[ready]
    return ordered


def _orderings(sources: Iterable[AbstractCapability[Any]]) -> list[CapabilityOrdering]:
    return [ordering for source in sources if (ordering := source.get_ordering())]


def _encloses(outer: Contribution, inner: Contribution) -> bool:
    # Ignore the ordering of a capability that contains both parts.
    outers, inners = _only_in(outer, inner), _only_in(inner, outer)
    return (
        _rank(outer) < _rank(inner)
        or any(_names_any(ordering.wraps, inners) for ordering in _orderings(outers))
        or any(_names_any(ordering.wrapped_by, outers) for ordering in _orderings(inners))
    )


def _rank(part: Contribution) -> int:
    return _RANKS[next((each.position for each in _orderings(part.sources) if each.position), None)]


def _only_in(part: Contribution, other: Contribution) -> list[AbstractCapability[Any]]:
    return [source for source in part.sources if not any(source is shared for shared in other.sources)]


def _names_any(references: Iterable[Reference], sources: Sequence[AbstractCapability[Any]]) -> bool:
    return any(
        isinstance(source, reference) if isinstance(reference, type) else source is reference
        for reference in references
        for source in sources
    )
