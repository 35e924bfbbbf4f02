"""The text that the server prepares for the console: diffs, Markdown and a card's conversation."""

import pytest

from tests.console.desk import BO, refund_of
from tests.server.support import listening
from turnbuckle._text import to_plain
from turnbuckle.server import AgentServer
from turnbuckle.server._diffs import changes_of
from turnbuckle.server._markdown import parse
from turnbuckle.turn.pending import PendingCall

SIGNS = {"added": "+", "removed": "-", "same": " ", "gap": "@"}
TWENTY = "".join(f"{number}\n" for number in range(20))


def shown(args, effect="file.write"):
    """Each diff as its path and lines, and the arguments that are left to show beside them."""
    terms = {"id": "q", "kind": "approval", "tool_name": "t", "tool_call_id": "c", "reason": ""}
    changes, covered = changes_of(PendingCall(args=args, effects=(effect,), targets=("/f",), **terms))
    diffs = [(each.path, [SIGNS[kind] + text for kind, text in each.lines]) for each in changes]
    return diffs, [name for name in args if name not in covered]


@pytest.mark.parametrize(
    ("args", "diffs", "left"),
    [
        ({"path": "f", "old_text": "a\nb\n", "new_text": "a\nc\n"}, [("f", [" a", "-b", "+c"])], []),
        (
            {"file_path": "f", "old_string": "a", "new_string": "", "replace_all": True},
            [("f", ["-a"])],
            ["replace_all"],
        ),
        ({"path": "f", "old_text": "a\n", "new_text": "a"}, [("f", [" a", "-"])], []),
        ({"path": "f", "old_text": "a\n", "new_text": "a\r\n"}, [("f", ["-a", "+a\r"])], []),
        (
            {"path": "f", "old_text": TWENTY, "new_text": f"{TWENTY}end\n"},
            [("f", [" 0", " 1", " 2", "@14 unchanged lines", " 17", " 18", " 19", "+end"])],
            [],
        ),
        ({"path": "f", "file_path": "g", "content": "a\n"}, [("f", ["+a"])], ["file_path"]),
        ({"edits": [{"oldText": "a", "newText": "b"}] * 2}, [("/f", ["-a", "+b"])] * 2, []),
        ({"edits": [{"oldText": "a", "newText": "b"}, "rm"]}, [], ["edits"]),
        (
            {"changes": [{"path": "f", "kind": {"type": "update"}, "diff": "@@ -1 +1 @@\n-a\n+b\n"}]},
            [("f", ["@@@ -1 +1 @@", "-a", "+b"])],
            [],
        ),
        ({"changes": [{"path": "f", "kind": {"type": "delete"}, "diff": "a"}]}, [("f", ["-a"])], []),
        ({"changes": [{"path": "f", "kind": {"type": "chmod"}, "diff": ""}]}, [], ["changes"]),
        ({"command": "*** Begin Patch\n+a"}, [("/f", ["@*** Begin Patch", "+a"])], []),
        ({"path": "f", "old_text": 1, "new_text": None}, [], ["path", "old_text", "new_text"]),
    ],
)
def test_a_file_edit_is_a_diff_and_no_argument_goes_unshown(args, diffs, left):
    assert shown(args) == (diffs, left)


def test_a_call_that_writes_no_file_is_no_diff():
    assert shown({"content": "Hello"}, "mail.send") == ([], ["content"])


def test_markdown_keeps_html_as_text_and_addresses_as_data():
    assert to_plain(parse('<i>a</i> ![b](http://c "d")')) == [
        {"tag": "p", "children": ["<i>a</i> ", {"tag": "image", "children": ["b"], "address": "http://c d"}]}
    ]


@pytest.mark.parametrize("text", [">" * 500 + " deep", "*a **b " * 300 + "deep" + "** b* " * 300])
def test_markdown_that_nests_too_deeply_loses_nothing(text):
    assert to_plain(parse(text)) == [{"tag": "pre", "children": [text]}]


@pytest.mark.slow
async def test_a_cards_conversation_is_the_end_of_it_and_long_texts_are_cut_or_refused(desk):
    for number in range(4):
        await desk.say("s", f"Question {number}", f"Answer {number}")
    [call] = (await desk.say("s", "x" * 1000, refund_of("A-1"))).pending
    async with listening(AgentServer([desk.agent], tokens=[BO])) as client:
        as_bo = {"by": None, "headers": {"Authorization": f"Bearer {BO.secret}"}}
        ids = {"session_id": "s", "question_id": call.id}
        context = await client.send("GET", "/v1/call/context", params=ids, **as_bo)
        await client.send("POST", "/v1/markdown", 422, json={"texts": ["x" * 30_000] * 2}, **as_bo)
    *before, last = (said["text"] for said in context["conversation"])
    assert (before, context["earlier"]) == (["Question 2", "Answer 2", "Question 3", "Answer 3"], True)
    assert last.endswith("(400 more characters)")
