"""The vendors' own SDK types, as judges of a request body. Unknown fields fail."""

import collections.abc
import json
import types
import typing
from functools import cache

import typing_extensions


def judge(request):
    if request.format == "google":
        _judge_gemini(request.body)
    else:
        problem = _mismatch(request.body, _params(request), "body")
        assert problem is None, problem


def _params(request):
    if request.path.endswith("/chat/completions"):
        from openai.types.chat import CompletionCreateParams

        return CompletionCreateParams
    if request.path.endswith("/responses"):
        from openai.types.responses import ResponseCreateParams

        return ResponseCreateParams
    if "anthropic-beta" in request.headers:
        from anthropic.types.beta import MessageCreateParams
    else:
        from anthropic.types import MessageCreateParams
    return MessageCreateParams


def _judge_gemini(body):
    from google.genai import types as gemini

    lists = {"contents": gemini.Content, "tools": gemini.Tool}
    singles = {
        "systemInstruction": gemini.Content,
        "toolConfig": gemini.ToolConfig,
        "generationConfig": gemini.GenerateContentConfig,
    }
    for name, value in body.items():
        for item in value if name in lists else [value]:
            (lists | singles)[name].model_validate_json(json.dumps(item))


@cache
def _fields(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def _mismatch(value, kind, where):
    """Why `value` is not a `kind`, or None. Pydantic would check `Iterable` lazily, and so not at all."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "__value__"):
        return _mismatch(value, kind.__value__, where)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return _mismatch(value, args[0], where)
    if origin in (typing.Union, types.UnionType):
        problems = [_mismatch(value, option, where) for option in args]
        return None if None in problems else max(problems, key=lambda problem: problem.count("/"))
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        fields = _fields(kind)
        required = {name for name, hint in fields.items() if typing.get_origin(hint) is typing.Required}
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{where}: unknown or missing {wrong} in {kind.__name__}"
        inner = [(item, fields[name], f"{where}/{name}") for name, item in value.items()]
    elif origin is dict and isinstance(value, dict):
        inner = [(item, args[1], f"{where}/{name}") for name, item in value.items()]
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence) and isinstance(value, list):
        inner = [(item, args[0], f"{where}/{index}") for index, item in enumerate(value)]
    else:
        plain = kind in (object, type(value)) or (kind is float and type(value) is int)
        fits = value in args if origin is typing.Literal else plain
        return None if fits else f"{where}: {value!r} is not {kind}"
    return next(filter(None, (_mismatch(*each) for each in inner)), None)
