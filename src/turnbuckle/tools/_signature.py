"""Maps between a function's parameters and the JSON object that a model sends."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from msgspec import NODEFAULT

from turnbuckle._callables import bound_by_position, layers, signature_of
from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.schema.compose import embed
from turnbuckle.schema.walk import Schema
from turnbuckle.tools._docstring import parse_docstring
from turnbuckle.tools._hints import resolve
from turnbuckle.tools._plain_types import is_pydantic_field, with_default
from turnbuckle.tools._reading import problem, retry
from turnbuckle.tools._schema import TypeSchema, json_schema_type, type_schema
from turnbuckle.turn.run_context import RunContext

_NOT_AN_OBJECT = "The arguments must be one JSON object, with a key for each parameter."
_NAMES_CONTEXT = re.compile(r"""['"]?(\w+\.)*RunContext\b""")


class Signature(NamedTuple):
    """What a tool needs to know of its function. It holds no reference to the function."""

    arguments: TypeSchema
    takes_ctx: bool
    description: str | None = None
    targetable: tuple[str, ...] = ()
    """The parameter names that `target=` may refer to."""
    positional: tuple[str, ...] = ()
    """The parameters that cannot be passed by keyword."""
    variadic: str | None = None
    flattened: str | None = None
    """The name of the function's only parameter, if the model is shown that parameter's fields instead."""
    needs_instance: bool = False


class _Argument(NamedTuple):
    name: str
    key: str
    """The parameter's name in JSON."""
    type: TypeSchema
    make_default: Callable[[], Any] | None
    default: Any = NODEFAULT


def schema_signature(json_schema: Mapping[str, Any], takes_ctx: bool) -> Signature:
    raw = json_schema_type(json_schema)
    if raw.json_schema.get("type", "object") != "object":
        raise UserError('Its JSON Schema must have "type": "object", with a property for each argument.')

    def convert(value: Any, path: str) -> Any:
        if not isinstance(value, dict):
            raise ModelRetry(_NOT_AN_OBJECT)
        return raw.convert(value, path)

    schema = {"type": "object"} | raw.json_schema
    arguments = TypeSchema(schema, convert, coerce_scalars=True)
    return Signature(arguments, takes_ctx, targetable=tuple(schema.get("properties", ())))


def function_signature(function: Callable[..., Any], takes_ctx: bool | None) -> Signature:
    chain = list(layers(function))
    inner = chain[-1]
    try:
        declared = signature_of(function).parameters
    except (TypeError, ValueError) as error:
        raise UserError("It has no signature to read. Wrap it in a function with type hints.") from error
    # What a partial has bound is the author's choice, and not the model's to override.
    reserved = {key for layer in chain if isinstance(layer, partial) for key in layer.keywords}
    reserved |= bound_by_position(chain) - declared.keys()
    parameters = [each for each in declared.values() if each.name not in reserved]

    scope = getattr(inner, "__qualname__", "").split(".")[-2:-1]
    needs_instance = scope not in ([], ["<locals>"]) and [p.name for p in parameters[:1]] in (
        ["self"],
        ["cls"],
    )
    if needs_instance:
        del parameters[0]
    if takes_ctx is None:
        takes_ctx = bool(parameters) and _is_context(parameters[0], inner)
    if takes_ctx:
        _check_context(parameters, inner)
        reserved.add(parameters.pop(0).name)

    description, notes = parse_docstring(_docstring(chain))
    by_name = {each.name: _argument(each, inner) for each in parameters}
    kinds = {each.kind: each.name for each in parameters}
    variadic = kinds.get(Parameter.VAR_POSITIONAL)
    extra = by_name.pop(kinds[Parameter.VAR_KEYWORD]).type if Parameter.VAR_KEYWORD in kinds else None
    last_by_position = Parameter.POSITIONAL_OR_KEYWORD if variadic else Parameter.POSITIONAL_ONLY
    positional = tuple(each.name for each in parameters if each.kind <= last_by_position)

    arguments = list(by_name.values())
    only = arguments[0] if len(arguments) == 1 and not extra else None
    if only and not only.make_default and "properties" in only.type.json_schema:
        flattened, schema = only.name, to_plain(only.type.json_schema)
        description = description or schema.pop("description", None)
        convert = partial(_convert_flattened, only)
    else:
        flattened, schema = None, to_plain(_object_schema(arguments, extra, notes))
        known = frozenset(name for each in arguments for name in (each.name, each.key))
        convert = partial(_convert_each, arguments, known, extra, reserved)
    return Signature(
        TypeSchema(schema, convert),
        takes_ctx,
        description,
        (*by_name, *(schema["properties"] if flattened else ())),
        positional,
        variadic,
        flattened,
        needs_instance,
    )


def _docstring(chain: list[Any]) -> str | None:
    """Return the outermost function's docstring, or else that of a callable object's class. Skip partials."""
    written = [each for each in chain if not isinstance(each, partial)]
    return next(
        (each.__doc__ for each in (*filter(inspect.isroutine, written), *written) if each.__doc__), None
    )


def _is_context(parameter: Parameter, function: Any) -> bool:
    hint = parameter.annotation
    if isinstance(hint, str) and _NAMES_CONTEXT.match(hint):
        return True  # even if it is imported for type checkers only
    try:
        hint = resolve(hint, function)
    except Exception:  # reported when the parameter is described
        return False
    members = get_args(hint) if get_origin(hint) in (Union, UnionType, Annotated) else (hint,)
    return any((get_origin(member) or member) is RunContext for member in members)


def _check_context(parameters: list[Parameter], function: Any) -> None:
    first = parameters[0] if parameters else None
    if (
        not first
        or first.kind > Parameter.POSITIONAL_OR_KEYWORD
        or not (first.annotation in (Parameter.empty, Any, "Any") or _is_context(first, function))
    ):
        raise UserError(
            "Its first parameter must be a positional `ctx: RunContext`. "
            "If it needs none, use tool_plain or takes_ctx=False."
        )


def _argument(parameter: Parameter, function: Any) -> _Argument:
    name = parameter.name
    if _is_context(parameter, function):
        raise UserError(
            f"Parameter {name!r} is a RunContext. Put it first, and use tool rather than tool_plain."
        )
    try:
        hint = Any if parameter.annotation is Parameter.empty else resolve(parameter.annotation, function)
    except Exception as error:  # a string hint is code, and may raise anything
        raise UserError(
            f"The hint of parameter {name!r} cannot be resolved: {error}. "
            "Define or import the type at the top of the module, outside `if TYPE_CHECKING`."
        ) from error

    default: Any = NODEFAULT if parameter.default is Parameter.empty else parameter.default
    make_default: Callable[[], Any] | None = None if default is NODEFAULT else lambda: default
    alias = None
    if parameter.kind is Parameter.VAR_POSITIONAL:
        hint, make_default = list[hint], list  # type: ignore[valid-type]
    elif any(map(is_pydantic_field, (default, *getattr(hint, "__metadata__", ())))):
        from turnbuckle.tools._pydantic_types import split_field

        hint, alias, make_default = split_field(hint, default)
        if is_pydantic_field(default):
            default = NODEFAULT if default.default_factory or not make_default else default.default
    try:
        return _Argument(name, alias or name, type_schema(hint), make_default, default)
    except UserError as error:
        raise UserError(f"Parameter {name!r}: {error}") from error


def _object_schema(arguments: list[_Argument], extra: TypeSchema | None, notes: dict[str, str]) -> Schema:
    defs: dict[str, Schema] = {}
    properties = {}
    for each in arguments:
        member = embed(each.type.json_schema, f"#/properties/{each.key}", defs)
        if note := notes.get(each.name):
            member["description"] = note
        properties[each.key] = member if each.default is NODEFAULT else with_default(member, each.default)
    schema: Schema = {"type": "object", "properties": properties}
    if required := [each.key for each in arguments if not each.make_default]:
        schema["required"] = required
    others = (embed(extra.json_schema, "#/additionalProperties", defs) or True) if extra else False
    return schema | {"additionalProperties": others} | ({"$defs": defs} if defs else {})


def _convert_each(
    arguments: list[_Argument],
    known: frozenset[str],
    extra: TypeSchema | None,
    reserved: set[str],
    given: Any,
    path: str,
) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ModelRetry(_NOT_AN_OBJECT)
    values: dict[str, Any] = {}
    problems: list[str] = []
    for name, key, kind, make_default, default in arguments:
        value = given.get(key, given.get(name, NODEFAULT))
        if value is not NODEFAULT and value is not default:
            _convert_into(values, name, kind, value, problems)
        elif make_default:
            values[name] = make_default()
        else:
            problems.append(problem(key, "This argument is required."))
    if not known.issuperset(given):
        unknown = [key for key in given if key not in known]
        for key in unknown:
            if extra and key not in reserved and key != "self":
                _convert_into(values, key, extra, given[key], problems)
            else:
                problems.append(_unknown(key, [each.key for each in arguments], len(problems)))
    if problems:
        raise retry(problems)
    return values


def _convert_into(
    values: dict[str, Any], name: str, kind: TypeSchema, value: Any, problems: list[str]
) -> None:
    try:
        values[name] = kind.convert(value, name)
    except ModelRetry as error:
        problems.append(error.message)


def _convert_flattened(only: _Argument, given: Any, path: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ModelRetry(_NOT_AN_OBJECT)
    schema = only.type.json_schema
    try:
        _refuse_unknown(given, schema)
        return {only.name: only.type.convert(given, "")}
    except ModelRetry:
        inner = given.get(only.name)
        if len(given) != 1 or isinstance(inner, str | int | float | list | None):
            raise
    # Validated arguments have this shape, and must validate again after a hook or a resume.
    value = only.type.validate_python(inner)
    if isinstance(inner, dict):
        _refuse_unknown(inner.keys() - to_plain(value).keys(), schema)  # computed fields are not unknown
    return {only.name: value}


def _refuse_unknown(keys: Iterable[str], schema: Schema) -> None:
    fields = schema["properties"]
    unknown = [key for key in keys if key not in fields]
    if unknown and not schema.get("additionalProperties"):
        raise retry([_unknown(key, list(fields), count) for count, key in enumerate(unknown)])


def _unknown(key: str, choices: list[str], reported: int) -> str:
    # Only the first few problems are shown, and a suggestion is slow to find.
    advice = did_you_mean(key, choices) if choices and reported < 10 else "Leave it out."
    return problem(str(key), f"There is no such argument. {advice}")
