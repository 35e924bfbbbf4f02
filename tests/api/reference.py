"""Writes docs/api.md: each public name as a stub, with the types and docstrings that its source gives it."""

import pkgutil
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import griffe

import turnbuckle

INNER = ("turnbuckle.cli", "turnbuckle.hooks", "turnbuckle.host", "turnbuckle.turn")
WIDTH = 110
INDENT = "    "
SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__getitem__"}
INTRODUCTION = """# API reference

This page is generated from the source. It lists every public name, and anything else may change; see
[the promises](upgrading.md#upgrade-turnbuckle). A name that several modules export is described once.
A class also has the members of the classes that it extends. A class of data with no `__init__` takes its
fields as arguments.
"""


@cache
def source():
    return griffe.load("turnbuckle", search_paths=[Path(turnbuckle.__file__).parents[1]])


@cache
def public_modules():
    found = (info.name for info in pkgutil.walk_packages(turnbuckle.__path__, "turnbuckle."))
    names = [name for name in found if "._" not in name and not name.startswith(INNER)]
    modules = [turnbuckle, *map(import_module, sorted(names))]
    return {module.__name__: sorted(module.__all__) for module in modules if hasattr(module, "__all__")}


def definition(path):
    """Where the name with this dotted path is defined, after following imports."""
    found = source().modules_collection[path]
    return found.final_target if found.is_alias else found


@cache
def homes():
    """The module that describes each public definition: of those that export it, the nearest to it."""
    exporters = {}
    for module, names in public_modules().items():
        for name in names:
            exporters.setdefault((definition(f"{module}.{name}").path, name), []).append(module)
    return {
        (path, name): max(modules, key=lambda m: (m != "turnbuckle", path.startswith(m), -len(m), m))
        for (path, name), modules in exporters.items()
    }


@cache
def public_paths():
    return {path for path, _ in homes()}


def members(cls):
    """Its public members, less those that the entry of a public ancestor describes."""
    public = [ancestor for ancestor in cls.mro() if ancestor.path in public_paths()]
    described = [owner for ancestor in public for owner in (ancestor, *ancestor.mro())]
    skipped = {name for owner in described for name in owner.members} - {"__init__"}
    found = {}
    for owner in (cls, *cls.mro()):
        if not any(owner is other for other in described):
            for name, member in owner.members.items():
                found.setdefault(name, member)
    return [
        member
        for name, member in found.items()
        if not member.is_alias
        and (not name.startswith("_") or name in SPECIAL_METHODS)
        and (name not in skipped or (member.is_attribute and member.docstring))
    ]


def docstring(item, indent):
    return [textwrap.indent(f'"""{item.docstring.value}"""', indent)] if item.docstring else []


def parameters(function):
    shown, starred = [], False
    kinds = griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.name.startswith("_"):
            continue
        if parameter.kind is kinds.keyword_only and not starred:
            shown.append("*")
        starred = starred or parameter.kind in (kinds.keyword_only, kinds.var_positional)
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
        shown.append(f"{stars}{parameter.name}{annotation}{default}")
    return shown


def function_stub(function, name, indent):
    head = f"{indent}{'async ' * ('async' in function.labels)}def {name}("
    tail = f") -> {function.returns}:" if function.returns else "):"
    listed = parameters(function)
    line = head + ", ".join(listed) + tail
    lines = [line]
    if len(line) > WIDTH:
        lines = [head, *(f"{indent}{INDENT}{parameter}," for parameter in listed), indent + tail]
    if not function.docstring:
        lines[-1] += " ..."
    shown = [str(d.value) for d in function.decorators if str(d.value).endswith(("method", "contextmanager"))]
    return [*(f"{indent}@{decorator}" for decorator in shown), *lines, *docstring(function, indent + INDENT)]


def attribute_type(attribute):
    """For `self.name = name`, this is the type of the constructor's parameter."""
    constructor = attribute.parent.members.get("__init__")
    if not attribute.annotation and constructor and attribute.name in constructor.parameters:
        return constructor.parameters[attribute.name].annotation
    return attribute.annotation


def attribute_stub(attribute, name, indent):
    annotation = attribute_type(attribute)
    has_default = attribute.labels & {"class-attribute", "module-attribute"} and attribute.value is not None
    value = str(attribute.value)
    line = f"{indent}{name}: {annotation}" if annotation else f"{indent}{name}"
    if has_default:
        line += f" = {value if len(value) <= 3 * WIDTH else '...'}"
    if "property" in attribute.labels and "writable" not in attribute.labels:
        line += "  # read-only"
    return [line, *docstring(attribute, indent)]


def class_stub(cls, name, indent):
    private = {ancestor.name for ancestor in cls.mro() if ancestor.path not in public_paths()}
    bases = [str(base) for base in cls.bases if str(base).partition("[")[0] not in private]
    bases += ["kw_only=True"] * (str(cls.keywords.get("kw_only")) == "True")
    body = docstring(cls, indent + INDENT)
    for member in sorted(members(cls), key=lambda m: (m.is_function, m.name != "__init__")):
        if member.name != "__init__" or member.lineno:  # a dataclass's constructor only repeats its fields
            body += [""] * bool(member.is_function and body) + stub(member, member.name, indent + INDENT)
    head = f"{indent}class {name}({', '.join(bases)}):" if bases else f"{indent}class {name}:"
    return [head, *body] if body else [f"{head} ..."]


def stub(item, name, indent=""):
    if item.is_class:
        return class_stub(item, name, indent)
    return (function_stub if item.is_function else attribute_stub)(item, name, indent)


def link(module):
    return f"[`{module}`](#{module.replace('.', '')})"


def module_section(module, names):
    blocks, elsewhere = [f"## {module}\n"], {}
    entries = []
    for name in names:
        item = definition(f"{module}.{name}")
        home = homes()[item.path, name]
        if home == module:
            entries.append(f"### {name}\n\n```py\n" + "\n".join(stub(item, name)) + "\n```\n")
        else:
            elsewhere.setdefault(home, []).append(f"`{name}`")
    if job := definition(module).docstring:
        blocks.append(job.value.partition("\n\n")[0] + "\n")
    if elsewhere:
        blocks.append("".join(f"- From {link(h)}: {', '.join(n)}\n" for h, n in sorted(elsewhere.items())))
    return "\n".join(blocks + entries)


def reference():
    contents = ", ".join(map(link, public_modules())) + "\n"
    return "\n".join([INTRODUCTION, contents, *(module_section(*item) for item in public_modules().items())])
