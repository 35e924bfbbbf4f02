"""Checks the arguments that rules name against the schemas of the tools that they govern."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._budget import Budget
from turnbuckle.policy._rule import Rule
from turnbuckle.policy._when import NO, Test, When
from turnbuckle.schema.resolve import parts
from turnbuckle.schema.walk import COMBINATORS, Schema

if TYPE_CHECKING:
    from turnbuckle.policy._policy import Policy

_KINDS = {"integer": "number", "number": "number", "string": "text", "boolean": "boolean"}
_WORDS = {"number": "a number", "text": "text", "boolean": "true or false", "object": "an object"}


def check_rules(rules: Iterable[Rule], tools: Iterable[tuple[str, Sequence[str], Mapping[str, Any]]]) -> None:
    """Check rules against tools.

    A rule for an effect that no tool has is skipped, since agents may share a policy.
    """
    tools = list(tools)
    for rule in rules:
        when: When | None = getattr(rule, "when", None)
        summed = rule.sum if isinstance(rule, Budget) else None
        if not (when or summed):
            continue
        schemas = {
            name: to_plain(schema) for name, effects, schema in tools if any(map(rule.is_for, effects))
        }
        if not schemas:
            continue
        about = f"{rule._noun} for {rule.effect!r}"
        if summed:
            _check_kind(f"{about} adds up {summed!r}", {"number"}, _find(about, summed, schemas))
        for path, tests in when.tests.items() if when else ():
            found = _find(about, path, schemas)
            for test in tests:
                claim = f"{about} tests {path!r} with `{test.name}`"
                _check_kind(claim, test.kinds, found)
                _check_choices(claim, test, found)


def unknown_arguments(policy: Policy, tool_name: str, arguments: Set[str]) -> Iterator[str]:
    """Yield a warning for each argument that the policy names for a tool in `tools:`, and the tool lacks.

    These are not errors, since a rule may be meant for another tool that has the same effect.
    """
    if (terms := policy.tool(tool_name)) is None:
        return
    named = dict.fromkeys(terms.target, "Its `target`")
    for rule in (*policy.grants, *policy.deny, *policy.reviews, *policy.budgets):
        if not isinstance(rule, str) and any(map(rule.is_for, terms.effects)):
            paths = [rule.sum] if isinstance(rule, Budget) else rule.when or ()
            named |= {path: f"{rule._noun} for {rule.effect!r}" for path in paths if path}
    for path, about in named.items():
        if path.partition(".")[0] not in arguments:
            yield (
                f"The tool {tool_name!r} has no argument {path!r}. {about} names it, and will always find it "
                f"missing. The tool's arguments are: {', '.join(sorted(arguments)) or 'none'}."
            )


def _find(about: str, path: str, schemas: Mapping[str, Schema]) -> list[Schema]:
    """Every schema that a value at this path may have, in any of the tools."""
    found: list[Schema] = []
    near: set[str] = set()
    steps = path.split(".")
    for root in schemas.values():
        nodes = _opened([root], root)
        for depth, step in enumerate(steps):
            names = {name for node in nodes for name in node.get("properties", ())}
            nodes = _opened([member for node in nodes for member in _members(node, step)], root)
            if not nodes:
                near |= {".".join([*steps[:depth], name]) for name in names}
                break
        found += nodes
    if not found:
        raise UserError(
            f"{about} names the argument {path!r}, which no tool with that effect has "
            f"({', '.join(list(schemas)[:5])}). {did_you_mean(path, near)}"
        )
    return found


def _opened(schemas: list[Any], root: Schema) -> list[Schema]:
    """The choices behind references and unions, with each list replaced by its items."""
    found: list[Schema] = []
    seen: set[int] = set()
    while schemas:
        nodes, schemas = [node for node in parts(schemas, root) if id(node) not in seen], []
        for node in nodes:
            seen.add(id(node))
            if "array" in _types(node):
                items = node.get("items")
                listed = [*node.get("prefixItems", ()), *(items if isinstance(items, list) else [items])]
                if described := [item for item in listed if isinstance(item, dict)]:
                    schemas += described
                else:
                    found.append({})
            refers = "$ref" in node or any(keyword in node for keyword in COMBINATORS)
            if _types(node) - {"array", "null"} or "properties" in node or not (refers or _types(node)):
                found.append(node)
    return found


def _members(node: Schema, name: str) -> Iterator[Schema]:
    properties, others = node.get("properties", {}), node.get("additionalProperties")
    if name in properties:
        yield properties[name] if isinstance(properties[name], dict) else {}
    elif isinstance(others, dict):
        yield others
    elif others or "patternProperties" in node:
        yield {}
    elif others is None and "properties" not in node and (not _types(node) or "object" in _types(node)):
        yield {}  # the schema does not say what it holds


def _types(node: Schema) -> set[str]:
    types = node.get("type", ())
    return {types} if isinstance(types, str) else set(types)


def _kinds(node: Schema) -> set[str]:
    if node.get("format") == "decimal":
        return {"number"}
    return {_KINDS.get(name, "object") for name in _types(node) - {"array", "null"}} or set(_WORDS)


def _check_kind(claim: str, wanted: Set[str], found: list[Schema]) -> None:
    kinds = {kind for node in found for kind in _kinds(node)}
    if kinds & wanted:
        return
    if "object" in kinds:
        fix = "Name one of its fields, with a dot."
    else:
        fix = "Change the rule's values or the argument's type. Quotes make a value text."
    needs, has = (" or ".join(_WORDS[kind] for kind in sorted(each)) for each in (wanted, kinds))
    raise UserError(f"{claim}, which needs {needs}, but the argument is {has}. {fix}")


def _check_choices(claim: str, test: Test, found: list[Schema]) -> None:
    """An argument with fixed choices can never pass a test that none of them passes."""
    if test.name == "from_user" or not all("enum" in node or "const" in node for node in found):
        return
    choices = [choice for node in found for choice in node.get("enum", [node.get("const")])]
    arguments = Arguments({"choices": choices})
    negated = test.name in ("not_in", "not_matches")
    if not negated and all(test.fit(value, arguments) is NO for value in arguments.at("choices")):
        listed = ", ".join(map(repr, choices[:20]))
        raise UserError(f"{claim}, which none of its choices can pass. They are {listed}.")
