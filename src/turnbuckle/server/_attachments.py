"""Decodes the files that a caller sends with a prompt.

Files are sent inline, never by URL. The model's provider would fetch a URL using the server's account.
"""

from __future__ import annotations

import base64
import re

from turnbuckle.exceptions import UserError
from turnbuckle.messages import BinaryContent

ONLY_INLINE = "An attachment is sent as base64 data. The server takes no address of a file."

_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}", re.ASCII)
_MAX_NAME = 255


def from_base64(data: str, media_type: str | None, name: str | None = None) -> BinaryContent:
    label = (media_type or "").partition(";")[0].strip().lower() or "application/octet-stream"
    if not _MEDIA_TYPE.fullmatch(label):
        raise UserError(f"{label!r:.80} is not a media type, such as image/png.")
    try:
        content = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UserError("An attachment's data is not valid base64.") from None
    if not content:
        raise UserError("An attachment is empty.")
    return BinaryContent(content, label, name[:_MAX_NAME] if name else None)


def from_data_url(url: str, name: str | None) -> BinaryContent:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise UserError(ONLY_INLINE)
    return from_base64(data, head.removeprefix("data:"), name)
