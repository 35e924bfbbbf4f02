"""Tidies a generated schema, nests one schema in another, and gathers a schema's definitions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from turnbuckle._text import to_json
from turnbuckle.schema.resolve import DEFS, Unresolvable, is_recursive, resolve
from turnbuckle.schema.walk import Schema, map_children, references, rewrite

_LARGEST_REPEAT = 2000  # bytes; inlining every shared definition could grow a schema exponentially
_LOCATING = ("$defs", "definitions", "$id", "$anchor", "$schema")


def tidy(schema: Schema) -> Schema:
    """A generated schema without titles, and with `$defs` only for recursive or large, shared types."""
    defs = {DEFS + name: body for name, body in schema.get("$defs", {}).items()}
    uses = Counter(references(schema))
    kept = {ref for ref in defs if is_recursive(ref, schema)}
    done: dict[str, Schema] = {}

    def definition(ref: str) -> Schema:
        if ref not in done:
            done[ref] = visit(defs[ref])
            if uses[ref] > 1 and len(to_json(done[ref])) > _LARGEST_REPEAT:
                kept.add(ref)
        return done[ref]

    def inline(node: Schema) -> Schema:
        return definition(node["$ref"]) | {key: value for key, value in node.items() if key != "$ref"}

    def visit(node: Schema) -> Schema:
        node = map_children({k: v for k, v in node.items() if k not in ("title", "$defs")}, visit)
        if "oneOf" in node and "discriminator" in node:
            # The tags already exclude each other, and far more providers take anyOf.
            tag = node.pop("discriminator")["propertyName"]
            node["anyOf"] = [_requiring(member, tag) for member in node.pop("oneOf")]
        if (ref := node.get("$ref")) in defs and ref not in kept:
            inlined = inline(node)
            return node if ref in kept else inlined
        return node

    root = visit(schema)
    if root.get("$ref") in defs:  # providers want to see `type` at the top
        root = inline(root)
    if kept:
        root["$defs"] = {ref.removeprefix(DEFS): definition(ref) for ref in defs if ref in kept}
    return root


def _requiring(member: Schema, tag: str) -> Schema:
    """Make `tag` required. A default makes it optional in its own model, but a union needs it to choose."""
    if "anyOf" in member:
        return member | {"anyOf": [_requiring(inner, tag) for inner in member["anyOf"]]}
    required = member.get("required", [])
    return member if tag in required else member | {"required": [tag, *required]}


def embed(schema: Schema, pointer: str, defs: dict[str, Schema]) -> Schema:
    """Rewrite `schema` to sit at `pointer` in a larger schema, and move its definitions to `defs`."""
    own: dict[str, Schema] = schema.get("$defs", {})
    clash = any(defs.get(name, body) != body for name, body in own.items())
    suffix = f"_{len(defs)}" if clash else ""

    def move(node: Schema) -> Schema:
        ref = node.get("$ref", "")
        if ref.startswith(DEFS):
            name, slash, rest = ref.removeprefix(DEFS).partition("/")
            node["$ref"] = f"{DEFS}{name}{suffix}{slash}{rest}"
        elif ref == "#" or ref.startswith("#/"):
            node["$ref"] = pointer + ref[1:]
        return node

    moved = rewrite({key: value for key, value in schema.items() if key not in ("$schema", "$id")}, move)
    defs.update({name + suffix: body for name, body in moved.pop("$defs", {}).items()})
    return moved


def bundle(schema: Schema, root: Schema) -> Schema:
    """`schema` with a copy in `$defs` of each part of `root` that it refers to, and no other definitions.

    Every reference then leads into `$defs`, so the rest can be rearranged without breaking one.
    """
    names: dict[str, str] = {}
    defs: dict[str, Schema] = {}

    def visit(node: Schema) -> Schema:
        node = map_children({key: value for key, value in node.items() if key not in _LOCATING}, visit)
        if (ref := node.get("$ref")) is None:
            return node
        if ref not in names:
            try:
                target = resolve(ref, root)
            except Unresolvable:
                return node
            names[ref] = definition_name(ref, names.values())
            defs[names[ref]] = visit(target)
        return node | {"$ref": DEFS + names[ref]}

    bundled = visit(schema)
    return bundled | {"$defs": defs} if defs else bundled


def definition_name(ref: str, taken: Collection[str]) -> str:
    """A new name in `$defs`, with nothing to escape, for what `ref` leads to."""
    name = "".join(filter(str.isalnum, ref.rpartition("/")[2])) or "Root"
    while name in taken:
        name += str(len(taken))
    return name
