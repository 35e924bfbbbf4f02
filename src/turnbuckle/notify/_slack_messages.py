"""Builds Slack messages. Text from a model or a user goes in `plain_text`, which Slack does not parse."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

from turnbuckle.policy import redact, redact_text
from turnbuckle.store import OutboxEvent
from turnbuckle.turn.pending import PendingCall, ToolApproved, ToolDenied, ToolOutcome
from turnbuckle.turn.receipt import Receipt

Block: TypeAlias = dict[str, Any]

APPROVE, DENY = "turnbuckle.approve", "turnbuckle.deny"

_MAX_SECTION = 2900
"""The longest section, in UTF-16 units. Slack's limit is 3,000 characters."""

_ANSWERS = {ToolApproved: "Approved", ToolDenied: "Denied", ToolOutcome: "Reported"}


def message(event: OutboxEvent, link: str | None, buttons_id: str | None) -> dict[str, Any]:
    """Return the arguments of `chat.postMessage` or `chat.update`.

    The message has buttons only if it shows the whole call, with nothing cut or masked.
    """
    call = event.question or event.receipt
    assert call is not None
    warnings = _warnings(event.question) if event.question else []
    targets = [f"Acts on: {_json(call.targets)}"] if call.targets else []
    whole = [f"{call.tool_name} {_json(call.args)}", *targets, *warnings]
    shown = [*map(_shown, [f"{call.tool_name} {_json(redact(call.args))}", *targets, *warnings])]
    heading = _heading(event)
    lines = [_shown(heading), _shown(_origin(event, call)), *shown, _shown(call.reason)]
    blocks = [_section(line) for line in lines if line]
    if event.kind == "asked" and event.question and event.question.kind == "approval" and buttons_id:
        if shown == [*map(_visible, whole)]:
            blocks.append(_buttons(event, buttons_id))
        else:
            blocks.append(_section("Part of this call is cut or masked here, so answer it in the console."))
    if link:
        blocks.append(
            {"type": "context", "elements": [{"type": "mrkdwn", "text": f"<{link}|Open the session>"}]}
        )
    # Slack parses the top-level text for mentions and links, so it never holds a user's or a model's text.
    return {
        "text": "A call is settled." if event.kind in ("answered", "withdrawn") else heading,
        "blocks": blocks,
    }


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _heading(event: OutboxEvent) -> str:
    if event.answer:
        votes = event.question.votes if event.question and isinstance(event.answer, ToolApproved) else ()
        names = dict.fromkeys(each.by or "an approver" for each in (*votes, event.answer))
        edited = isinstance(event.answer, ToolApproved) and event.answer.override_args is not None
        return f"{_ANSWERS[type(event.answer)]} by {', '.join(names)}{', with other arguments' * edited}."
    if event.kind == "withdrawn":
        return "This call no longer waits."
    if event.kind == "in_doubt":
        return "This call may or may not have taken effect."
    asks_approval = event.question and event.question.kind == "approval"
    return "A call waits for approval." if asks_approval else "A call waits for its result."


def _origin(event: OutboxEvent, call: PendingCall | Receipt) -> str:
    asker = call.requested_by if isinstance(call, Receipt) else call.requester and call.requester.id
    facts = {"Asked by": asker, "Tenant": event.tenant, "Agent": event.agent, "Session": event.session_id}
    title = [f"First prompt: {_json(event.title)}"] if event.title else []
    return " | ".join([*(f"{name}: {value}" for name, value in facts.items() if value), *title])


def _warnings(question: PendingCall) -> list[str]:
    warnings = []
    if question.repeats and question.kind == "approval":
        warnings.append(f"Warning: approving may make this happen twice. {question.repeats.reason}")
    if question.labels:
        warnings.append(f"Warning: the session has read untrusted text from {', '.join(question.labels)}.")
    return warnings


def _visible(text: str) -> str:
    """Escape line breaks, invisible characters and direction overrides, so that no text is hidden."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _shown(text: str) -> str:
    units = _visible(redact_text(text, limit=_MAX_SECTION)).encode("utf-16-le")
    kept = units[: 2 * _MAX_SECTION]
    return kept.decode("utf-16-le", "ignore") + "\u2026" * (kept != units)


def _plain(text: str) -> Block:
    return {"type": "plain_text", "text": text, "emoji": False}


def _section(text: str) -> Block:
    return {"type": "section", "text": _plain(text)}


def _buttons(event: OutboxEvent, block_id: str) -> Block:
    value = _json([event.session_id, event.subject])
    buttons = [
        {"type": "button", "action_id": action, "text": _plain(label), "style": style, "value": value}
        for action, label, style in ((APPROVE, "Approve", "primary"), (DENY, "Deny", "danger"))
    ]
    return {"type": "actions", "block_id": block_id, "elements": buttons}
