"""A request as the API received it, with views that read the same in every wire format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from turnbuckle.testing._formats import FORMATS
from turnbuckle.testing._formats.common import Contents
from turnbuckle.testing._script import Call, Json


@dataclass
class Request:
    """A request that the API received.

    `path` includes the query. Header names are lower case. Requests on one socket share `connection`.
    """

    format: str
    path: str
    headers: Mapping[str, str] = field(repr=False)
    body: Json
    connection: int

    @property
    def model(self) -> str:
        if self.format == "google" or "/publishers/anthropic/" in self.path:
            return self.path.partition("?")[0].rpartition("/")[2].rpartition(":")[0]
        return str(self.body.get("model", ""))

    @property
    def stream(self) -> bool:
        return ":streamGenerateContent" in self.path or bool(self.body.get("stream"))

    @cached_property
    def _contents(self) -> Contents:
        return FORMATS[self.format].read(self.body)

    @property
    def instructions(self) -> str:
        """Every system and developer text, with a blank line between them."""
        return "\n\n".join(filter(None, self._contents.texts["system"]))

    @property
    def user_texts(self) -> list[str]:
        return self._contents.texts["user"]

    @property
    def assistant_texts(self) -> list[str]:
        return self._contents.texts["assistant"]

    @property
    def tools(self) -> dict[str, Any]:
        """The parameter schema of each function on offer, by name."""
        return self._contents.tools

    @property
    def tool_names(self) -> list[str]:
        return list(self.tools)

    @property
    def tool_required(self) -> bool:
        return self._contents.tool_required

    @property
    def output_schema(self) -> Json | None:
        """The JSON schema that the answer's text must fit, if the request sets one."""
        return self._contents.output_schema

    @property
    def tool_calls(self) -> list[Call]:
        """The earlier calls that the request repeats to the model."""
        return self._contents.calls

    @property
    def tool_results(self) -> list[str]:
        return [text for _, text in self._contents.results]

    @property
    def tool_result_ids(self) -> list[str | None]:
        """The call that each of `tool_results` answers."""
        return [call_id for call_id, _ in self._contents.results]
