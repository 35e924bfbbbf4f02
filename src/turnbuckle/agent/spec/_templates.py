"""Handlebars templates in a spec's instructions, which are filled in from the turn's `deps`.

Only a spec with `deps_schema` has templates. In any other, braces are text and get a warning.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from turnbuckle._documents.place import Place
from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import MissingExtraError, TurnbuckleWarning, UserError
from turnbuckle.turn.run_context import RunContext

_TEMPLATE = re.compile(r"(?<!\$)\{\{[{~]?\s*(?:[#@]|[^\W\d][\w.-]*\s*~?\}\})")
"""Matches a variable or a block, but not JSON with doubled braces or the `${{ name }}` of a CI file."""


def apply_templates(given: Mapping[str, Any], values: dict[str, Any], place: Place) -> None:
    """Remove `deps_schema` from `values`, and compile the instructions in `given` as a template."""
    schema = values.pop("deps_schema", None)
    instructions = _texts(given.get("instructions"))
    if any(map(_TEMPLATE.search, _texts(given.get("description")))):
        _warn("Only instructions may be a template.", place / "description")
    place /= "instructions"
    if schema is None:
        if any(map(_TEMPLATE.search, instructions)):
            _warn("To fill it in from deps, add deps_schema to the spec.", place)
    elif any("{{" in text for text in instructions):
        # One template for all of the texts, so that they keep their order.
        source = "\n\n".join(place.expand(text, quote=_as_plain_text) for text in instructions)
        with place.blamed():
            values["instructions"] = _compile(source, schema)


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]


def _as_plain_text(value: str) -> str:
    return value.replace("{{", r"\{{")


def _warn(advice: str, place: Place) -> None:
    message = place.error(f"This looks like a template, but its braces reach the model as they are. {advice}")
    warnings.warn(str(message), TurnbuckleWarning, stacklevel=2)


def _compile(source: str, schema: dict[str, Any]) -> Callable[[RunContext[Any]], str]:
    try:
        import pydantic_handlebars as handlebars
    except ImportError as error:
        raise MissingExtraError("A template in a spec", "templates") from error

    declared = schema.get("properties") or {}
    try:
        template = handlebars.compile(source)
    except handlebars.HandlebarsParseError as error:
        raise UserError(rf"This is not a valid template: {error}. For two braces, write \{{{{.") from None
    for issue in handlebars.check_template_compatibility(source, schema).issues:
        hint = "" if "." in issue.field_path else did_you_mean(issue.field_path, declared)
        raise UserError(f"The template does not fit deps_schema: {issue.message}. {hint}".strip())
    # Read only these fields, since deps may also hold a connection or a key.
    names = {*declared, *handlebars.extract_dependencies(source)}
    required = set(schema.get("required") or ())

    def instructions(ctx: RunContext[Any]) -> str:
        deps = ctx.deps
        if isinstance(deps, Mapping):
            fields = {name: deps[name] for name in names if name in deps}
        else:
            fields = {name: getattr(deps, name) for name in names if hasattr(deps, name)}
        if missing := sorted(required & names - fields.keys()):
            raise UserError(
                f"The spec's deps_schema requires {missing[0]!r}, which this turn's deps lack. "
                "Pass deps= with that key or attribute."
            )
        return template.render(to_plain(fields))

    return instructions
