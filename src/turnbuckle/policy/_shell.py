"""Splits a shell command into the simple commands that it runs and the files that it writes.

Only lists and pipelines of literal words are understood. tree-sitter finds their structure. Since it reads
some text differently from bash, each word and each gap between two words is then checked as well.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from turnbuckle._record import Record

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_PARSED = 10_000
"""In characters. Parsing a long pipeline takes quadratic time."""

SYNTAX = ";&|<>(){}$`\\#"

_HAS_SYNTAX = re.compile(f"[{re.escape(SYNTAX)}\n\t]")
_PIECE = rf"""([^\s'"{re.escape(SYNTAX)}]++)|'([^']*+)'|"((?:[^"\\$`]|\\[^\n])*+)\""""
_GROUPS = ("program", "list", "pipeline", "redirected_statement", "command", "command_name")
_WORDS = ("word", "number", "string", "raw_string", "concatenation", "variable_assignment")
_PIPES = ("|", "|&")
_SEPARATORS = (";", "&&", "||", *_PIPES)
_NAMES = {
    "command_substitution": "a substitution",
    "process_substitution": "a substitution",
    "simple_expansion": "an expansion",
    "expansion": "an expansion",
    "arithmetic_expansion": "an expansion",
    "brace_expression": "an expansion",
    "heredoc_redirect": "a here-document",
    "herestring_redirect": "a here-string",
    "comment": "a comment",
    "&": "a background job",
    "subshell": "a subshell",
}
_OTHER = "shell syntax other than a list or a pipeline"

# These two are slow to compile, so `re` compiles and caches them when a command is first read.
_CHANGES_SHELL = (
    r"\.|alias|bind|builtin|command|coproc|declare|enable|eval|exec|export|fc|getopts|hash|history|let|local"
    r"|mapfile|read|readarray|readonly|set|shopt|source|time|trap|typeset|ulimit|umask|unalias|unset|wait"
)
"""Built-ins that can change what the commands after them mean, or that run another built-in."""
_RUNS_CODE = (
    r"(?i)((ba|da|z|k|a|c|tc|fi|s|r|mo)?sh|pwsh|powershell|cmd|busybox|eval|trap|alias|source|su|runuser|sg"
    r"|watch|xargs|parallel|find|flock|script|tmux|screen|at|batch|crontab|make|scp|rsync|[gmn]?awk|i?python"
    r"|pypy|perl|ruby|irb|php|node|nodejs|deno|bun|lua|r|rscript|tclsh|expect|osascript|gdb|ed|ex|vim?"
    r"|psql|mysql|mariadb|sqlite|duckdb|mongosh|redis-cli)[0-9.]*(\.exe)?"
)
"""Programs that run their arguments or input as code, so that quoted shell syntax is interpreted again."""


class Unparsed(Exception):
    """Raised for a command that is not understood. The message names the cause, such as "a substitution"."""


class Command(Record, frozen=True):
    text: str
    """The command's words as they were written, without its redirections."""
    masked: str | None
    """The same, with each word that holds quoted syntax blanked out. None if that syntax might be run."""
    changes_shell: bool
    runs_input: bool


class Script(Record, frozen=True):
    commands: tuple[Command, ...]
    writes: tuple[str, ...]
    may_move: bool
    """Whether the script may change its working directory."""

    def places(self, folder: str | None) -> dict[str, str | None]:
        """Each file that it writes, with its absolute path if that can be known."""
        start = "" if self.may_move else folder or ""
        paths = {file: os.path.join(start, file) for file in self.writes}  # noqa: PTH118 - as it is written
        return {file: path if path.startswith("/") else None for file, path in paths.items()}


def is_shell(effect: str) -> bool:
    return effect.partition(".")[0].lower() == "shell"


def has_syntax(command: str) -> bool:
    return _HAS_SYNTAX.search(command) is not None


def fragments(command: str) -> list[str]:
    """The text between its syntax, quoted or not. This finds commands also where `parse` gives up."""
    return [piece.strip() for piece in _HAS_SYNTAX.split(command.replace("\t", " "))]


@lru_cache(maxsize=16)  # a call is decided under each matrix and policy that binds it
def parse(command: str) -> Script:
    """Parse a shell command. Raises `Unparsed` if it is not understood."""
    if len(command) > MAX_PARSED:
        raise Unparsed(f"shell syntax and over {MAX_PARSED:,} characters")
    if not re.sub("[\n\t]", "", command).isprintable():
        raise Unparsed("control characters")
    from tree_sitter import Parser

    source = command.encode()
    root = Parser(_bash()).parse(source).root_node
    if root.has_error:
        raise Unparsed("syntax that could not be read")
    reading = _Reading(source)
    for node in _leaves(root):
        reading.take(node)
    return reading.finish()


@cache
def _bash() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _leaves(root: Node) -> Iterator[Node]:
    """Words, redirections and separators in order. A long list nests too deeply for recursion."""
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type in _GROUPS:
            stack += reversed(node.children)
        else:
            yield node


class _Reading:
    """Collects the simple commands and redirections of one shell command as it is parsed."""

    def __init__(self, source: bytes) -> None:
        self._source = source
        self._end = 0
        self._commands: list[Command] = []
        self._writes: list[str] = []
        self._may_move = False
        self._words: list[str] = []
        self._redirected = self._piped = False

    def take(self, node: Node) -> None:
        gap = self._gap(node.start_byte)
        self._end = node.end_byte
        if "\n" in gap and (self._words or self._redirected):
            self._end_command()
        touches = not gap and (self._words or self._redirected)
        if node.type in _SEPARATORS:
            self._end_command()
            self._piped = node.type in _PIPES
        elif node.type == "file_redirect":
            if touches and (self._text(node)[0].isdigit() or (self._words and self._words[-1].isdigit())):
                raise Unparsed("an unclear redirection")  # bash may take the digits for a descriptor
            self._redirect(node)
        elif node.type in _WORDS and not touches:
            self._words.append(self._word(node))
        else:
            raise Unparsed(_name(node))

    def finish(self) -> Script:
        self._gap(len(self._source))
        if self._words or self._redirected or not self._commands:
            self._end_command()
        return Script(tuple(self._commands), tuple(dict.fromkeys(self._writes)), self._may_move)

    def _text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode()

    def _gap(self, until: int) -> str:
        gap = self._source[self._end : until].decode()
        if gap.strip(" \t\n"):
            raise Unparsed("a backslash outside quotes" if "\\" in gap else _OTHER)
        return gap

    def _word(self, node: Node) -> str:
        word = self._text(node)
        if node.type not in _WORDS or not re.fullmatch(f"(?:{_PIECE})++", word):
            raise Unparsed(_name(node, "a special character outside quotes"))
        return word

    def _redirect(self, node: Node) -> None:
        self._redirected = True
        written, destination = self._text(node), node.children[-1]
        if re.fullmatch(r"[12]?>& *[12]|< */dev/null", written):
            return
        operator = self._source[node.start_byte : destination.start_byte].decode()
        if not re.fullmatch(r"([12]?(>|>>|>\|)|&>>?)[ \t]*", operator):
            raise Unparsed("input from a file" if written[0] == "<" else "an unclear redirection")
        word = self._word(destination)
        path = _unquoted(word)
        if path == "/dev/null":
            return
        # Bash opens a connection for /dev/tcp/..., and the rest of these differ from process to process.
        if re.search(r"[*?\[~]", word) or re.search(r"(^|/)(dev|proc)/", path) or not path:
            raise Unparsed("a redirection to something other than a plain path")
        self._writes.append(path)

    def _end_command(self) -> None:
        words, values = self._words, list(map(_unquoted, self._words))
        first = next((at for at, word in enumerate(words) if not re.match(r"\w+(\[.*)?\+?=", word)), None)
        if first is None or re.search(r"[*?\[]", words[first]):
            raise Unparsed("a part that names no program")
        program = values[first]
        sets_variable = program == "printf" and any(re.match(r"-v|.*%[^%a-z]*l*n|[*?\[]", v) for v in values)
        changes_shell = sets_variable or re.fullmatch(_CHANGES_SHELL, program) is not None
        runs_code = any(re.fullmatch(_RUNS_CODE, value.rpartition("/")[2]) for value in values)
        # Some built-ins expand a quoted argument again, as `test -v 'a[$(...)]'` does.
        inert = not (runs_code or changes_shell or any(re.search(r"`|\$[({\[]", value) for value in values))
        masked = " ".join("\ufffd" * len(word) if has_syntax(word) else word for word in words)
        self._commands.append(
            Command(" ".join(words), masked if inert else None, changes_shell, runs_code and self._piped)
        )
        self._may_move |= changes_shell or program in ("cd", "pushd", "popd")
        self._words, self._redirected, self._piped = [], False, False


def _unquoted(word: str) -> str:
    pieces = re.findall(_PIECE, word)
    return "".join(bare + single + re.sub(r'\\([$`"\\])', r"\1", double) for bare, single, double in pieces)


def _name(node: Node, otherwise: str = _OTHER) -> str:
    """What the node is, or the first thing in it that has a name."""
    nodes = [node]
    for each in nodes:
        if each.type in _NAMES:
            return _NAMES[each.type]
        nodes += each.children
    return otherwise
