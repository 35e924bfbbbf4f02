"""Images, audio, video and documents, as bytes or as URLs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError

MAX_FILE_BYTES = 100 * 2**20
_USUAL_NAMES = {"image/apng": "image/png", "audio/x-wav": "audio/wav", "audio/x-flac": "audio/flac"}


def _guess_media_type(name: str) -> str | None:
    import mimetypes

    return mimetypes.guess_type(name)[0]


class BinaryContent(Record, frozen=True, tag="binary", tag_field="kind"):
    """A file's bytes."""

    data: bytes
    media_type: str
    identifier: str | None = None
    """A file name, for the providers that want one."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> BinaryContent:
        file = Path(path)
        try:
            with file.open("rb") as stream:
                data = stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from None
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MB for one file.")
        return cls(data, _guess_media_type(file.name) or "application/octet-stream", file.name)

    @property
    def base64(self) -> str:
        import base64

        return base64.b64encode(self.data).decode()

    @property
    def data_uri(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def is_audio(self) -> bool:
        return self.media_type.startswith("audio/")

    @property
    def is_video(self) -> bool:
        return self.media_type.startswith("video/")

    def __repr__(self) -> str:
        return f"BinaryContent({len(self.data)} bytes of {self.media_type})"


def with_true_type(file: BinaryContent) -> BinaryContent:
    """Return `file` with the media type that its bytes show. Providers refuse a file with the wrong type."""
    import filetype

    label = file.media_type.partition(";")[0].strip().lower()
    found: str = filetype.guess_mime(file.data) or ""
    found = _USUAL_NAMES.get(found, found)
    # Detecting a container such as MP4 or ZIP says less about the content than the declared type does.
    is_certain = found.startswith("image/") or found in ("application/pdf", "audio/wav")
    media_type = found if is_certain or (found and label == "application/octet-stream") else label
    return file if media_type == file.media_type else BinaryContent(file.data, media_type, file.identifier)


class FileUrl(Record, frozen=True, tag_field="kind"):
    """A URL that is passed to the provider to fetch. Turnbuckle never fetches it."""

    url: str
    media_type: str | None = None

    def guess_media_type(self) -> str | None:
        return self.media_type or _guess_media_type(self.url.partition("?")[0])


class ImageUrl(FileUrl, frozen=True, tag="image-url"):
    """An image at a URL."""


class AudioUrl(FileUrl, frozen=True, tag="audio-url"):
    """Audio at a URL."""


class VideoUrl(FileUrl, frozen=True, tag="video-url"):
    """A video at a URL."""


class DocumentUrl(FileUrl, frozen=True, tag="document-url"):
    """A document at a URL."""


Media: TypeAlias = BinaryContent | ImageUrl | AudioUrl | VideoUrl | DocumentUrl
UserContent: TypeAlias = str | Media
