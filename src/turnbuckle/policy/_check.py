"""Checks on what people write in a policy. A mistake here could allow too much, so nothing is guessed."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from turnbuckle._effects import name_fault, pattern_fault
from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import TurnbuckleWarning, UserError

T = TypeVar("T")

MAX_ID = 400  # a store indexes it


@contextmanager
def inside(*keys: str | int) -> Iterator[None]:
    """Note on an error which part of a policy was being read, so that a file can name the line."""
    try:
        yield
    except UserError as error:
        vars(error)["_policy_keys"] = (*keys, *keys_of(error))
        raise


@contextmanager
def entry(name: str, key: str | int) -> Iterator[None]:
    """Like `inside`, but the message also names the entry, for a policy that was not read from a file."""
    try:
        yield
    except UserError as error:
        named = UserError(f"{name}[{key!r:.80}]: {error}")
        vars(named).update(_policy_keys=(name, key, *keys_of(error)), _policy_problem=str(error))
        raise named from None


def problem_of(error: UserError) -> str:
    """The message, without the name that `entry` put before it."""
    return getattr(error, "_policy_problem", str(error))


def keys_of(error: UserError) -> tuple[str | int, ...]:
    return getattr(error, "_policy_keys", ())


def instance(what: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        expected = "true or false" if kind is bool else f"a {kind.__name__}"
        raise UserError(f"{what} must be {expected}, not {value!r:.80}.")
    return value


def text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{what} must be a string that is not empty, not {value!r:.80}.")
    return value


def optional_text(owner: str, key: str, value: object) -> str | None:
    if value is None:
        return None
    with inside(key):
        return text(f"{owner}'s {key}", value)


def rule_id(owner: str, value: object) -> str | None:
    given = optional_text(owner, "id", value)
    if given and len(given) > MAX_ID:
        with inside("id"):
            raise UserError(f"{owner}'s id has at most {MAX_ID} characters. Choose a shorter one.")
    return given


def effect(what: str, value: object, *, exact: bool = False, warns_of_dot: bool = False) -> str:
    """The name of one effect or, unless it must be `exact`, a glob.

    A name that ends with a dot looks like a prefix, but matches no longer name. It is refused, except where
    release 0.1.0 took one, and there it gives a warning.
    """
    name = text(what, value)
    if fault := (name_fault if exact else pattern_fault)(name):
        raise UserError(f"{what} must be well formed. {fault}")
    if name.endswith("."):
        stem = name.rstrip(".")[:80]
        choices = repr(stem) if exact else f"{stem!r} or {stem + '.*'!r}"
        message = f"{what} must be well formed. {name!r:.80} ends with a dot. Write {choices}."
        if not warns_of_dot:
            raise UserError(message)
        warnings.warn(message, TurnbuckleWarning, stacklevel=3)
    return name


def choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{what} cannot be {value!r:.80}. {did_you_mean(value, choices)}")


def items(what: str, value: object) -> tuple[Any, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise UserError(f"{what} must be a list, not {value!r:.80}.")
    return tuple(value)


def texts(what: str, value: object) -> tuple[str, ...]:
    """A lone string is one item, never a list of its letters."""
    found = (value,) if isinstance(value, str) else items(what, value)
    return tuple(text(f"Each of {what}", item) for item in found)


def keys(what: str, data: object, known: Collection[str], required: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise UserError(f"{what} must be a mapping, not a {type(data).__name__}.")
    for key in data:
        if key not in known:
            with inside(str(key)):
                raise UserError(f"{what} has an unknown key {key!r:.80}. {did_you_mean(key, known)}")
    for key in required:
        if key not in data:
            raise UserError(f"{what} needs the key {key!r}.")
    return dict(data)


def receipt_key(key: object) -> bytes | None:
    if key is None:
        return None
    if not isinstance(key, str | bytes) or not key:
        raise UserError("A receipt key must be a string or bytes, and not empty. Pass None for no key.")
    return key.encode("utf-8", "surrogateescape") if isinstance(key, str) else key
