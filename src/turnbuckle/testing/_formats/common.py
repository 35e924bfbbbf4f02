"""What the wire formats have in common."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from turnbuckle.testing._script import Call, Json

CREATED = 1_700_000_000


@dataclass
class Contents:
    """What a request says, in whichever format it came."""

    texts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    calls: list[Call] = field(default_factory=list)
    results: list[tuple[str | None, str]] = field(default_factory=list)
    tools: dict[str, Any] = field(default_factory=dict)
    tool_required: bool = False
    output_schema: Json | None = None

    def add_text(self, role: str, content: Any) -> None:
        self.texts["system" if role == "developer" else role] += texts_of(content)

    def add_call(self, name: str, args: Any, call_id: str | None) -> None:
        self.calls.append(Call(name, Call(name, args).value, call_id))

    def add_result(self, call_id: str | None, content: Any) -> None:
        self.results.append((call_id, "\n".join(texts_of(content))))


def texts_of(content: Any) -> list[str]:
    """The texts in a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return [content] if content else []
    return [block["text"] for block in content or () if "text" in block and not block.get("thought")]


def data_event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event({"type": kind, **fields})
