"""Tools that a provider runs on its own side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from turnbuckle._record import Record

__all__ = [
    "AbstractNativeTool",
    "CodeExecutionTool",
    "ImageGenerationTool",
    "MCPServerTool",
    "WebFetchTool",
    "WebSearchTool",
    "XSearchTool",
]


class AbstractNativeTool(Record, frozen=True, kw_only=True):
    """A tool that the provider runs.

    The gate allows or refuses it before the request, and cannot gate each use.
    """

    kind: ClassVar[str]


class WebSearchTool(AbstractNativeTool, frozen=True, kw_only=True):
    kind: ClassVar[str] = "web_search"
    search_context_size: Literal["low", "medium", "high"] | None = None
    user_location: Mapping[str, str] | None = None
    allowed_domains: Sequence[str] | None = None
    blocked_domains: Sequence[str] | None = None
    max_uses: int | None = None


class WebFetchTool(AbstractNativeTool, frozen=True, kw_only=True):
    kind: ClassVar[str] = "web_fetch"
    allowed_domains: Sequence[str] | None = None
    blocked_domains: Sequence[str] | None = None
    max_uses: int | None = None
    enable_citations: bool = False
    max_content_tokens: int | None = None


class XSearchTool(AbstractNativeTool, frozen=True, kw_only=True):
    kind: ClassVar[str] = "x_search"
    allowed_x_handles: Sequence[str] | None = None
    excluded_x_handles: Sequence[str] | None = None
    from_date: str | None = None
    to_date: str | None = None
    enable_image_understanding: bool = False
    enable_video_understanding: bool = False


class CodeExecutionTool(AbstractNativeTool, frozen=True, kw_only=True):
    kind: ClassVar[str] = "code_execution"


class ImageGenerationTool(AbstractNativeTool, frozen=True, kw_only=True):
    kind: ClassVar[str] = "image_generation"
    model: str | None = None
    background: Literal["transparent", "opaque", "auto"] | None = None
    output_format: Literal["png", "webp", "jpeg"] | None = None
    quality: Literal["low", "medium", "high", "auto"] | None = None
    size: str | None = None
    aspect_ratio: str | None = None


class MCPServerTool(AbstractNativeTool, frozen=True, kw_only=True):
    """An MCP server that the provider calls.

    A request with one is never retried once sent, since it may have acted.
    """

    kind: ClassVar[str] = "mcp_server"
    id: str
    url: str
    authorization_token: str | None = None
    headers: Mapping[str, str] | None = None
    allowed_tools: Sequence[str] | None = None
    description: str | None = None

    def __repr__(self) -> str:
        return f"MCPServerTool(id={self.id!r})"
