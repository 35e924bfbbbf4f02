"""`ImageGeneration` and `XSearch`. Only providers have these tools, so the fallback is another model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Any, Literal

from turnbuckle.capabilities._web._base import WebCapability, check_unlimited, clipped, native_tool
from turnbuckle.capabilities.abstract import NativeToolSource
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import ModelRetry, ToolFailed, UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import BinaryContent, MessageList, ModelRequest, ModelResponse
from turnbuckle.models import Model, ModelRequestParameters
from turnbuckle.native_tools import AbstractNativeTool, ImageGenerationTool, XSearchTool
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import RunContext

_MAX_ANSWER = 20_000
_MAX_IMAGES = 4
_MAX_HANDLES = 20


class ImageGeneration(WebCapability):
    """Lets the model make images, which are in `result.response.images`.

    For a model that cannot, `fallback_model` adds the tool `generate_image`, whose result is the image.
    """

    description = "Make an image."

    def __init__(
        self,
        *,
        native: bool | ImageGenerationTool | Callable[..., Any] = True,
        local: Literal[False] | Callable[..., Any] | AbstractToolset[Any] | None = None,
        fallback_model: str | Model | None = None,
        image_model: str | None = None,
        background: Literal["transparent", "opaque", "auto"] | None = None,
        output_format: Literal["png", "webp", "jpeg"] | None = None,
        quality: Literal["low", "medium", "high", "auto"] | None = None,
        size: str | None = None,
        aspect_ratio: str | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        options = {
            "model": image_model,
            "background": background,
            "output_format": output_format,
            "quality": quality,
            "size": size,
            "aspect_ratio": aspect_ratio,
        }
        if fallback_model is not None:
            self._helper = _HelperModel(
                fallback_model, local, native_tool(native or True, ImageGenerationTool, **options)
            )
            local = Tool(self._generate, name="generate_image")
        source = native_tool(native, ImageGenerationTool, **options)
        super().__init__(
            native=source, local=local, id=id, description=description, defer_loading=defer_loading
        )

    def get_required_features(self) -> Sequence[RuntimeCapability]:
        return (*super().get_required_features(), RuntimeCapability.MULTI_MODAL)

    async def _generate(self, ctx: RunContext[Any], prompt: str) -> list[BinaryContent]:
        """Make an image.

        Args:
            prompt: A full description of the image.
        """
        response = await self._helper.ask(ctx, "Generate the image that the user describes.", prompt)
        if not response.images:
            raise ToolFailed(f"No image was made. {response.text or '':.500}".strip())
        return response.images[:_MAX_IMAGES]


class XSearch(WebCapability):
    """Lets an xAI model search X. For another model, `fallback_model` adds the tool `x_search`."""

    description = "Search posts on X."

    def __init__(
        self,
        *,
        native: bool | XSearchTool | Callable[..., Any] = True,
        local: Literal[False] | Callable[..., Any] | AbstractToolset[Any] | None = None,
        fallback_model: str | Model | None = None,
        allowed_x_handles: Sequence[str] | None = None,
        excluded_x_handles: Sequence[str] | None = None,
        from_date: date | str | None = None,
        to_date: date | str | None = None,
        enable_image_understanding: bool = False,
        enable_video_understanding: bool = False,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        if allowed_x_handles and excluded_x_handles:
            raise UserError("xAI takes allowed_x_handles or excluded_x_handles, not both.")
        if len(allowed_x_handles or excluded_x_handles or ()) > _MAX_HANDLES:
            raise UserError(f"xAI takes at most {_MAX_HANDLES} handles.")
        limits = {
            "allowed_x_handles": allowed_x_handles,
            "excluded_x_handles": excluded_x_handles,
            "from_date": _day("from_date", from_date),
            "to_date": _day("to_date", to_date),
        }
        options = {
            **limits,
            "enable_image_understanding": enable_image_understanding,
            "enable_video_understanding": enable_video_understanding,
        }
        check_unlimited(local, **limits)
        if fallback_model is not None:
            self._helper = _HelperModel(
                fallback_model, local, native_tool(native or True, XSearchTool, **options)
            )
            local = Tool(self._search, name="x_search", idempotent=True)
        source = native_tool(native, XSearchTool, **options)
        super().__init__(
            native=source, local=local, id=id, description=description, defer_loading=defer_loading
        )

    async def _search(self, ctx: RunContext[Any], query: str) -> str:
        """Search posts on X.

        Args:
            query: What to find out.
        """
        response = await self._helper.ask(ctx, "Search X and report what you find, with links.", query)
        if response.finish_reason == "content_filter":
            raise ToolFailed("The provider withheld the results.")
        return clipped(response.text or "There are no results.", _MAX_ANSWER)


class _HelperModel:
    """A fallback model that has the native tool. Each call is one request, without the conversation."""

    def __init__(self, model: str | Model, local: object, tool: NativeToolSource | bool) -> None:
        if local:
            raise UserError("Pass local= or fallback_model=, not both.")
        if not isinstance(tool, AbstractNativeTool):
            raise UserError("fallback_model= needs a fixed native tool, not a function that gives one.")
        self._model, self._tool = model, tool
        if not self._current().supports_native_tool(tool):
            raise UserError(f"The fallback_model {model!r} has no provider-side {tool.kind}.")

    def _current(self) -> Model:
        """Return the model. A name is resolved on each call, so that it uses the current API key."""
        return self._model if isinstance(self._model, Model) else LLM(self._model)

    async def ask(self, ctx: RunContext[Any], instructions: str, prompt: str) -> ModelResponse:
        if not prompt.strip():
            raise ModelRetry("The request is empty.")
        parameters = ModelRequestParameters(instructions=instructions, native_tools=(self._tool,))
        messages = MessageList([ModelRequest.user_text_prompt(prompt)])
        return await ctx.turn.ask_model(self._current(), messages, parameters)


def _day(name: str, value: date | str | None) -> str | None:
    try:
        return None if value is None else f"{datetime.fromisoformat(str(value)):%Y-%m-%d}"
    except ValueError:
        raise UserError(f"{name} is a date such as 2030-01-31, not {value!r:.80}.") from None
