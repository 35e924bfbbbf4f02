"""Replies as people paste them: each reads like the clean one, or is refused with its fault named."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnbuckle import UserError
from turnbuckle.host._pasted import ACTIONS_EXAMPLE, ANSWER_EXAMPLE, MAX_CHARACTERS, Reply, read_reply

PROMPT = f"## Task\n\nReply so:\n{ACTIONS_EXAMPLE}\n{ANSWER_EXAMPLE}"
ARGS = {"path": "a b.md", "text": 'Say "hi", {twice}\n```\nok', "n": [1, -2.5, True, None]}
CLEAN = json.dumps({"actions": [{"tool": "write", "args": ARGS}]}, indent=2)


def read(text):
    return read_reply(text, PROMPT, may_be_prose=False)


def curled(text):
    """As a word processor does it: a quote after a blank or a bracket opens, and any other closes."""
    return "".join(
        ("“" if before in " \n{[" else "”") if char == '"' else char
        for before, char in zip(f" {text}", text, strict=False)
    )


PASTES = {
    "clean": CLEAN,
    "prose and a fence": f"Here's my plan {{roughly}}, \"as is:\n```json\n{CLEAN}\n```\nOK? :-}}",
    "a fence that never closes": f"~~~\n{CLEAN}",
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "curly quotes": curled(CLEAN),
    "no-break and zero-width spaces": CLEAN.replace("  ", "\xa0\u200b"),
    "a raw line break in a string": CLEAN.replace("\\n", "\r\n"),
    "trailing commas": CLEAN.replace("null\n", "null,\n").replace("}\n  ]", "},\n  ]"),
    "the examples echoed": f"You asked for {ACTIONS_EXAMPLE} or {curled(ANSWER_EXAMPLE)}, so: {CLEAN}",
    "the format abridged": f'I will use {{"actions": [...]}}: {CLEAN}',
    "the whole chat": f"You said:\r\n{PROMPT}\nClaude said:\n{CLEAN}".replace("\n\n", "\r\n\r\n"),
    "said twice": f"{CLEAN}\nIn short: {json.dumps(json.loads(CLEAN))}",
    "other JSON beside it": f'```\n{{"broken": [1\n```\nIt has {{"x": {{"answer": 42}}}}. {CLEAN}',
    "the vendors' key names": CLEAN.replace('"tool"', '"why": "to", "name"').replace('"args"', '"arguments"'),
}


@pytest.mark.parametrize("text", PASTES.values(), ids=PASTES)
def test_it_reads_like_the_clean_reply(text):
    assert read(text) == Reply([("write", ARGS)], None)


@pytest.mark.parametrize("text", ['{"answer": "He said “no”, twice"}', "{“answer”: “He said “no”, twice”}"])
def test_curly_quotes_inside_a_text_are_kept(text):
    assert read(text).answer == "He said “no”, twice"


FAULTS = [
    (" \r\n", "It is empty"),
    (None, "not text"),
    (PROMPT, "the prompt itself"),
    (f"Like so: {ACTIONS_EXAMPLE}", "only repeats the prompt's example"),
    ("I'll write the file now.", "no JSON object"),
    (CLEAN[:-10], "broken or cut off"),
    (CLEAN[: CLEAN.index("Say") + 2], "broken or cut off"),
    (f'{{"answer": "Done."}} {CLEAN[:-10]}', "broken or cut off"),
    ('{"actions": [{"tool": "pay", "args": {"n": 1 000}}]}', "broken or cut off"),
    (f'{CLEAN}\nOr else: {{"answer": "Done."}}', "several replies"),
    ('{"actions": [], "answer": " "}', "neither actions nor an answer"),
    ('{"answer": "a", "answer": "b"}', "same key twice"),
    ('{"answer": NaN}', "NaN"),
    ('{"answer": %s}' % ("9" * 5000), "too long"),
    ('{"action": [{"tool": "write"}], "answer": "Written."}', "'action' beside"),
    ('{"actions": {"tool": "write"}}', "must be a list"),
    ('{"actions": [{"tool": "clean", "only": "tmp"}]}', "action 1 is not"),
    ('{"actions": [{"tool": "a"}, "b"]}', "action 2 is not"),
    (json.dumps({"actions": [{"tool": "a"}] * 101}), "at most 100"),
    ('{"answer": ' + "[" * 5000, "nested more than"),
    ("x" * (MAX_CHARACTERS + 1), "the limit is 1,000,000"),
]


@pytest.mark.parametrize(("text", "says"), FAULTS, ids=[says for _, says in FAULTS])
def test_an_unclear_reply_is_refused(text, says):
    with pytest.raises(UserError, match=f"{says}.*still waits"):
        read(text)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ['{"', "{“", '{"a":"', "{ ", " ", "” ", '{"a":1}', '{"a"```', ", ", "\\"])
def test_the_longest_reply_is_read_in_one_pass(unit):
    """Anything quadratic would outlast the suite's timeout."""
    with pytest.raises(UserError):
        read(("{“" + unit * MAX_CHARACTERS)[:MAX_CHARACTERS])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), JSON, max_size=3), st.booleans(), st.sampled_from([None, 2]))
def test_valid_json_is_never_changed_by_the_repairs(args, ascii_only, indent):
    text = json.dumps({"actions": [{"tool": "t", "args": args}]}, ensure_ascii=ascii_only, indent=indent)
    assert read(f"```json\n{text}\n```").actions == [("t", args)]


@given(st.lists(st.sampled_from([*'{}[]",:\\“” `1', '"answer"', '"actions"', '"tool"', "```", "\ud800"])))
def test_any_text_gives_a_reply_or_a_refusal(pieces):
    with suppress(UserError):
        reply = read('{"answer":' + "".join(pieces))
        assert reply.actions or reply.answer
