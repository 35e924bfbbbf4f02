"""Reading the reply for a copy-and-paste runtime as people paste it.

One pass finds the JSON objects among the prose and fences. Only punctuation is repaired, and only outside
straight-quoted strings. Where a reply could mean two things it is refused, since its actions will run.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from turnbuckle._record import Record
from turnbuckle._text import to_json, to_plain
from turnbuckle.exceptions import UserError

MAX_CHARACTERS = 1_000_000
MAX_ACTIONS = 100
MAX_DEPTH = 100

ACTIONS_EXAMPLE = '{"actions": [{"tool": "<tool name>", "args": {"<parameter>": "<value>"}}]}'
ANSWER_EXAMPLE = '{"answer": "<your final answer>"}'
_PLACEHOLDERS = ("<tool name>", "<your final answer>")

_CURLY = "\u201c\u201d\u201e"
_QUOTE = f'["{_CURLY}]'
_BLANK = r"[\s\ufeff\u200b]"
_OPENING = re.compile(rf"\{{{_BLANK}*+{_QUOTE}")
_OUR_KEY = re.compile(rf"{_QUOTE}(?:actions|answer){_QUOTE}\s*+:")
# Curly quotes also occur in ordinary text, so one ends a string only if valid JSON could follow it.
_STRING_END = rf"{_QUOTE}(?=\s*+(?:[:}}\]]|,\s*+(?:{_QUOTE}|[-\d{{}}\[\]]|true\b|false\b|null\b)))"
_TOKEN = re.compile(
    rf"""(?P<kept> "(?:[^"\\]|\\.)*+" | [^"{_CURLY}{{}}\[\],`\s\ufeff\u200b]++ | ,(?!\s*+[}}\]]) | `(?!``))
      | [{_CURLY}] (?P<curly> (?:\\.|(?!{_STRING_END}).)*+) {_QUOTE}
      | (?P<open> [{{\[]) | (?P<close> [}}\]]) | (?P<fence> ```) | {_BLANK}++ | ,""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_ELLIPSIS = re.compile(r'\{"\w+":\[?(?:\.\.\.|\u2026)\]?\}')


class Reply(Record, frozen=True):
    actions: list[tuple[str, dict[str, Any]]]
    answer: str | None
    """A typed answer is given as its JSON."""


def read_reply(pasted: object, prompt: str, *, may_be_prose: bool) -> Reply:
    """What `pasted` proposes and answers. Raises `UserError` unless that is clear."""
    if not isinstance(pasted, str | dict):
        _refuse(f"It is {type(pasted).__name__}, not text")
    text = pasted if isinstance(pasted, str) else to_json(pasted).decode()
    if len(text) > MAX_CHARACTERS:
        _refuse(f"It has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    before, echoed, after = _unix(text).removeprefix("\ufeff").rpartition(_unix(prompt).strip())
    text = (after if after.strip() else before).strip()
    if not text:
        _refuse("It is the prompt itself" if echoed else "It is empty")

    replies: list[Reply] = []
    has_example = False
    for source in _objects(text):
        if not _OUR_KEY.search(source) or _ELLIPSIS.fullmatch(source):
            continue
        if (reply := _reply(_parse(source))) is None:
            continue
        if not (reply.actions or reply.answer):
            _refuse("It has neither actions nor an answer")
        if all(name in _PLACEHOLDERS for name, _ in reply.actions) and reply.answer in (None, *_PLACEHOLDERS):
            has_example = True
        elif reply not in replies:
            replies.append(reply)
        if len(replies) > 1:
            _refuse("It holds several replies that differ. Keep only the one that is meant")
    if replies:
        return replies[0]
    if has_example:
        _refuse("It only repeats the prompt's example")
    if not may_be_prose:
        _refuse(f'It has no JSON object with "actions" or "answer". A final answer is {ANSWER_EXAMPLE}')
    return Reply([], text)


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n")


def _objects(text: str) -> Iterator[str]:
    """Each outermost object, with its punctuation repaired. One that never closes ends at a fence."""
    position = 0
    while opening := _OPENING.search(text, position):
        pieces, depth, position = [], 0, opening.start()
        while token := _TOKEN.match(text, position):
            kind, position = token.lastgroup, token.end()
            if kind == "fence":
                break
            if kind == "curly":
                pieces.append(f'"{_ESCAPE.sub(_straightened, token[kind])}"')
            elif kind:
                # Blanks are dropped, but "1 000" must not become a number.
                apart = pieces and pieces[-1][-1].isalnum() and token[0][0].isalnum()
                pieces.append(f" {token[0]}" if apart else token[0])
            depth += (kind == "open") - (kind == "close")
            if depth > MAX_DEPTH:
                _refuse(f"It is nested more than {MAX_DEPTH} deep")
            if depth == 0:
                break
        else:  # the text ended, perhaps inside a string
            pieces.append(text[position:])
            position = len(text)
        yield "".join(pieces)


def _straightened(escape: re.Match[str]) -> str:
    return '\\"' if escape[0][-1] in f'"{_CURLY}' else escape[0]


def _parse(source: str) -> dict[str, Any]:
    try:
        parsed = json.loads(source, strict=False, object_pairs_hook=_unique, parse_constant=_not_a_number)
    except json.JSONDecodeError as error:
        near = source[max(error.pos - 30, 0) : error.pos + 30]
        _refuse(f"Its JSON is broken or cut off, near {near!r}")
    except UserError:
        raise
    except ValueError:
        _refuse("It holds a number that is too long")
    return to_plain(parsed)  # type: ignore[no-any-return]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        _refuse("One of its objects has the same key twice")
    return members


def _not_a_number(constant: str) -> NoReturn:
    _refuse(f"It holds {constant}, which is not JSON")


def _reply(found: dict[str, Any]) -> Reply | None:
    if not found.keys() & {"actions", "answer"}:
        return None
    actions, answer = found.pop("actions", None) or [], found.pop("answer", None)
    if stray := [key for key, value in found.items() if value and isinstance(value, list | dict)]:
        _refuse(f'It has {stray[0]!r:.80} beside "actions" and "answer", which would be ignored')
    if not isinstance(actions, list) or len(actions) > MAX_ACTIONS:
        _refuse(f'Its "actions" must be a list of at most {MAX_ACTIONS}')
    if answer is not None:
        answer = (answer if answer.strip() else None) if isinstance(answer, str) else to_json(answer).decode()
    return Reply([_action(action, number) for number, action in enumerate(actions, 1)], answer)


def _action(action: Any, number: int) -> tuple[str, dict[str, Any]]:
    rest = dict(action) if isinstance(action, dict) else {}
    names = [rest.pop(key) for key in ("tool", "name") if key in rest]
    given = [rest.pop(key) for key in ("args", "arguments") if key in rest]
    args = {} if not given or given[0] is None else given[0]
    # Without "args", other keys are likely to be arguments, which the call must not lose.
    is_clear = len(names) == 1 and (len(given) == 1 or not (given or rest))
    if not (is_clear and isinstance(names[0], str) and isinstance(args, dict)):
        _refuse(f'Its action {number} is not of the form {{"tool": "name", "args": {{...}}}}')
    return names[0], args


def _refuse(problem: str) -> NoReturn:
    raise UserError(f"The reply was not taken. {problem}. Nothing ran, and the turn still waits for a reply.")
