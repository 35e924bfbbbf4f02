"""Failures of other people's tools, which cannot promise that nothing happened.

Each is a `ToolFailed`, so the model gets its message and the turn goes on.
"""

from __future__ import annotations

from turnbuckle.exceptions import ModelRetry, ToolFailed


class CommandFailed(ToolFailed):
    """A shell command ran, and ended with an error. Its outcome is known, so it leaves no doubt."""


class FailedInDoubt(ToolFailed):
    """The tool failed, and may have taken effect first."""


class ErrorResult(FailedInDoubt):
    """An MCP server answered with an error, which is what the SDKs make of any exception in a tool.

    `target` only names the tool. If the call has no better one, the doubt is about its arguments, so that a
    model can correct its mistake.
    """

    def __init__(self, message: str, target: str = "") -> None:
        super().__init__(message)
        self.target = target


def did_nothing(error: BaseException | None) -> bool:
    """Whether a tool that raised `error` has said that nothing happened."""
    return isinstance(error, ToolFailed | ModelRetry) and not isinstance(error, CommandFailed | FailedInDoubt)


def leaves_doubt(error: BaseException) -> bool:
    return not (did_nothing(error) or isinstance(error, CommandFailed))
