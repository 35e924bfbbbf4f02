"""A policy from a file of its own, or from the `policy:` of a spec."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import truediv
from typing import Any, TypeVar

from turnbuckle._documents.file import read
from turnbuckle._documents.place import Place
from turnbuckle._documents.values import Reader, without_notes
from turnbuckle.exceptions import SpecError, UserError
from turnbuckle.policy import _check
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._policy import KEY_VARIABLE, Policy
from turnbuckle.policy._shapes import PolicyFile
from turnbuckle.policy._targets import anchor

P = TypeVar("P", bound=Policy)


def read_policy(cls: type[P], path: str | os.PathLike[str]) -> P:
    data, origin = read(path, "A policy file")
    place = Place(origin)
    if not isinstance(data, Mapping):
        found = "is empty" if data is None else "is not one"
        raise place.error(f"A policy file is a mapping with keys such as 'grants', but this {found}.")
    if "policy" in data:
        raise (place / "policy").error("A policy file has its keys at the top level, not under 'policy'.")
    if "receipt_key" in data:
        raise (place / "receipt_key").error(f"A file is no place for this key. Set {KEY_VARIABLE} instead.")
    return build_policy(cls, Reader().read(without_notes(data), PolicyFile, place), place)


def build_policy(cls: type[P], terms: dict[str, Any], place: Place) -> P:
    """The policy that `terms` describe, once they have been read as the types in `_shapes`."""
    for name in ("grants", "deny", "reviews", "budgets"):
        for index, rule in enumerate(terms.get(name) or ()):
            if isinstance(rule, dict):
                _read_numbers(rule, place / name / index)
    for index, grant in enumerate(terms.get("grants") or ()):
        if grant["effect"].lower().partition(".")[0] == "file":
            with _blamed(place / "grants" / index):
                _anchor(grant, place)
    with _blamed(place):
        return cls.from_dict(terms)


@contextmanager
def _blamed(place: Place) -> Iterator[None]:
    """Report a mistake at the key that the policy's own checks were reading."""
    try:
        yield
    except SpecError:
        raise
    except UserError as error:
        with reduce(truediv, _check.keys_of(error), place).blamed():
            raise UserError(_check.problem_of(error)) from None


def _anchor(grant: dict[str, Any], place: Place) -> None:
    """Resolve a grant's paths against the file's folder, and not the working directory."""
    Grant.from_dict(grant)  # anchoring would turn an empty pattern into the whole folder
    for key in grant.keys() & {"targets", "exclude"}:
        grant[key] = [anchor(each, excluding=key == "exclude", start=place.folder) for each in grant[key]]


def _read_numbers(rule: dict[str, Any], place: Place) -> None:
    """Take each number as it was written, since a float keeps only its first digits."""
    if "limit" in rule:
        rule["limit"] = _as_written(rule["limit"], place / "limit")
    for path, tests in rule.get("when", {}).items():
        for name in tests.keys() & {"min", "max"}:
            tests[name] = _as_written(tests[name], place / "when" / path / name)


def _as_written(number: object, place: Place) -> object:
    _, text = place.origin.spellings.get(place.keys, (None, ""))
    if re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{2}0", text):
        whole, short = text.replace(".", ""), text.rstrip("0").rstrip(".")
        raise place.error(f"{text} is {whole} in some countries and {short} in others. Write one of those.")
    return text if re.fullmatch(r"-?(0|[1-9][0-9]*)\.[0-9]+", text) else number
