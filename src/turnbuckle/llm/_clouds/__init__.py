"""Bedrock, Vertex AI and Azure: the same wire formats, at other addresses and with renewed credentials."""

from __future__ import annotations

from typing import Any

import msgspec

from turnbuckle._text import to_json


def with_fields(body: bytes, *, removed: tuple[str, ...], defaults: dict[str, Any]) -> bytes:
    """`body` with other top-level fields. The values that stay are copied, and not encoded again."""
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    return to_json(defaults | {name: value for name, value in fields.items() if name not in removed})
