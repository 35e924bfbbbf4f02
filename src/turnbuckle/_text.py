"""Small helpers for ids, JSON and error messages, shared by every layer."""

from __future__ import annotations

import os
from collections.abc import ItemsView, Iterable, KeysView, Mapping, Sequence, Set, ValuesView
from typing import Any

import msgspec

from turnbuckle._tables import converter_for


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice nearest to `name`, or all of them if none is near."""
    import difflib

    valid = sorted(choices)
    folded = {choice.lower(): choice for choice in valid}
    if near := difflib.get_close_matches(str(name).lower()[:200], folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    if not valid:
        return "There are none to choose from."
    return f"Choose from: {', '.join(valid[:40])}{', ...' if len(valid) > 40 else ''}."


def _plain(value: Any) -> Any:
    if convert := converter_for(type(value)):
        return convert(value)
    if hasattr(value, "model_dump"):
        try:
            return value.model_dump(mode="json", by_alias=True)
        except (TypeError, ValueError):
            # Tried second, since a subclass's `model_dump` may not accept `fallback`.
            return _dumpable(value).model_dump(mode="json", by_alias=True, fallback=to_plain, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    # These get here only as dict keys, where returning a list would recurse.
    if isinstance(value, list | tuple):
        return to_json(value).decode()
    if isinstance(value, Sequence | KeysView | ValuesView | ItemsView):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def _dumpable(value: Any) -> Any:
    """Return a copy without the values that pydantic fails to dump: `NaT`, and bytes that are not text.

    The model is still dumped in JSON mode, because its serialisers for that mode may hide a secret.
    """
    if hasattr(type(value), "model_copy"):
        return value.model_copy(update=_dumpable(dict(value)))
    if type(value) is dict:
        return {key: _dumpable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_dumpable, value))
    if type(value) is bytes and value.decode(errors="ignore").encode() != value:
        return to_plain(value)
    return None if type(value).__name__ == "NaTType" else value


def _well_formed(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-8", "replace").decode()
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    return [_well_formed(item) for item in value] if isinstance(value, list | tuple) else value


def _in_order(value: Any) -> Any:
    """Return `value` in JSON types, with every set sorted, since a set's order differs between processes."""
    if isinstance(value, Set):
        return sorted(map(_in_order, value), key=_encode_sorted)
    if isinstance(value, list | tuple):
        return [_in_order(item) for item in value]
    if isinstance(value, Mapping):
        return {str(to_plain(key)): _in_order(item) for key, item in value.items()}
    if hasattr(type(value), "model_fields"):
        return _in_order(dict(value))
    if names := getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", None):
        return {name: _in_order(getattr(value, name, None)) for name in names}
    return to_plain(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
_encode_known = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(enc_hook=_in_order, order="sorted").encode


def to_json(value: Any) -> bytes:
    """Encode anything that a tool may return. An object with no JSON form becomes its `str`."""
    try:
        return _encode(value)
    except UnicodeEncodeError:  # lone surrogates, which undecodable file names and output carry
        return _encode(_well_formed(msgspec.to_builtins(value, enc_hook=_plain)))


def is_plain(value: Any) -> bool:
    """Whether `value` can be encoded without calling a method of another library's object."""
    try:
        _encode_known(value)
    except (TypeError, ValueError):
        return False
    return True


def to_plain(value: Any) -> Any:
    """A private copy of `value` made of JSON types alone."""
    return msgspec.json.decode(to_json(value))


def canonical_json(value: Any) -> bytes:
    """JSON that is the same for equal values in every process: keys and sets are sorted."""
    try:
        return _encode_sorted(value)
    except (TypeError, UnicodeEncodeError):  # keys that are not text, sets with no order, lone surrogates
        return _encode_sorted(_in_order(value))
