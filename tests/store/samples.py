"""Entries for the store tests."""

from datetime import UTC, datetime
from decimal import Decimal

from msgspec.structs import replace

from turnbuckle import messages as m
from turnbuckle.turn import journal as j
from turnbuckle.turn.pending import EarlierAttempt, PendingCall, ToolApproved, ToolDenied, ToolOutcome
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt
from turnbuckle.usage import RequestUsage

AT = datetime(2026, 1, 2, 3, 4, 5, 678, tzinfo=UTC)
STARTED = j.TurnStarted("t1", AT, "native", agent="clerk")
ENDED = j.TurnEnded("completed", "done")
LATE = j.LateOutcome("c1", 1, "refund", "passed", AT)


def started_by(name, tenant=None, agent="clerk"):
    return j.TurnStarted("t1", AT, "native", agent=agent, principal=Principal(name, tenant=tenant))


def said(text):
    return j.MessageAdded(m.ModelRequest((m.UserPromptPart(text),), timestamp=AT))


def intent(call="c1", attempt=1):
    return j.Intent(call, attempt, "refund", {"order": "A-17"}, "d1", "approval:ops", "native", ("pay",))


def asked(call="c1", *questions):
    fields = {
        "kind": "approval",
        "tool_name": "refund",
        "tool_call_id": call,
        "args": {},
        "reason": "no grant",
    }
    return j.Asked(call, tuple(PendingCall(id=name, asked_at=AT, **fields) for name in questions or ["q1"]))


def answered(question="q1", answer=None):
    return j.Answered(question, answer or ToolApproved(by="ops"), AT)


def finished(call="c1"):
    return j.CallFinished(m.ToolReturnPart("refund", {"ok": True}, call))


def question(name, call="c1", **fields):
    usual = {"kind": "approval", "tool_name": "refund", "args": {}, "reason": "no grant", "asked_at": AT}
    return j.Asked(call, (PendingCall(id=name, tool_call_id=call, **usual | fields),))


def receipted(session_id="s1", **fields):
    return j.Receipted(replace(_RECEIPT, session_id=session_id, **fields))


def texts(state):
    return [message.parts[0].content for message in state.messages]


async def write(store, session_id, *entries, parent_id=None, spend=()):
    journal = await store.open(session_id, parent_id=parent_id)
    try:
        await journal.append(entries, spend)
    finally:
        await journal.close()
    return journal.state


_IMAGE = m.BinaryContent(b"\x89PNG\x00\xff", "image/png", "label.png")
_LINKS = [kind("https://example.com/a") for kind in (m.ImageUrl, m.AudioUrl, m.VideoUrl, m.DocumentUrl)]
_RESPONSE = m.ModelResponse(
    (
        m.ThinkingPart("hm", "signature", provider_name="test", provider_details={"a": 1}),
        m.TextPart("One moment."),
        m.FilePart(_IMAGE),
        m.NativeToolCallPart("web_search", {"query": "A-17"}, "n1"),
        m.NativeToolReturnPart("web_search", ["found"], "n1"),
        m.ToolCallPart("refund", '{"order": "A-17"}', "c1"),
    ),
    usage=RequestUsage(input_tokens=7, output_tokens=3, reported_cost=Decimal("0.25")),
    model_name="test",
    finish_reason="tool_call",
    timestamp=AT,
)
_RECEIPT = Receipt(
    session_id="s1",
    turn_id="t1",
    tool_call_id="c1",
    tool_name="refund",
    status="passed",
    runtime="native",
    created_at=AT,
    sequence=1,
    hash="h1",
)

# What format-1.db holds. Today's code must keep reading it as exactly this.
EVERY_KIND = [
    STARTED,
    j.MessageAdded(
        m.ModelRequest(
            (m.SystemPromptPart("Be brief."), m.UserPromptPart(("Refund \0 \udc80 é", _IMAGE, *_LINKS))),
            timestamp=AT,
        )
    ),
    j.MessageAdded(_RESPONSE),
    asked("c1", "q1", "q2", "q3"),
    answered("q1"),
    answered("q2", ToolDenied("No.", "ops")),
    answered("q3", ToolOutcome({"id": 4}, "ops")),
    j.TurnResumed("native"),
    intent(),
    j.Outcome("c1", 1, "passed"),
    j.Receipted(_RECEIPT),
    finished(),
    j.MessageAdded(m.ModelRequest((finished().result, m.RetryPromptPart("Again.")), timestamp=AT)),
    j.ValueSet("todo", [1, 2.5, None, {"a": "b"}]),
    ENDED,
    LATE,
]

_EARLIER = EarlierAttempt(id="s1 c1 1", tool_name="refund", args={"order": "A-17"}, idempotency_key="k")
ADDED_IN_FORMAT_2 = [
    j.Voted("q1", ToolApproved(principal=Principal("bo", tenant="acme", roles=["lead"])), AT),
    j.Doubted((_EARLIER,), ("s1 c0 1",)),
    j.Labelled(("read_mail",)),
    j.CallClosed("c1"),
    j.PromptWithdrawn(),
]


async def write_format_1(store):
    """Made format-1.db, which was then closed. A later format gets a file and a function of its own."""
    await write(store, "s1", *EVERY_KIND, spend=[j.GrantUse("g1", 1)])
    await write(store, "s1/child", STARTED, asked(), parent_id="s1")
    await store.remember("ann", "Likes the café in 東京")
