"""The two sides of a turn: a runtime decides what happens next, and only the host makes it happen."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from turnbuckle._record import Record

if TYPE_CHECKING:
    from turnbuckle.messages import AgentStreamEvent, MessageList, ModelRequest, ModelResponse, ToolResultPart
    from turnbuckle.turn.context import PreparedTurnContext
    from turnbuckle.turn.definitions import ModelRequestParameters
    from turnbuckle.turn.nodes import AgentNode, End, NodeResult

    Target = Callable[[dict[str, Any]], Any]

RunBuiltin: TypeAlias = Callable[[dict[str, Any]], Awaitable[Any]]
"""Runs one of a runtime's own tools with the arguments that the gate allowed, and gives its result."""


class Suspension(BaseException):
    """Unwinds a runtime when the turn has to wait. Catching it changes nothing: the turn still waits."""


class BuiltinTool(Record, frozen=True):
    """One of a runtime's own tools, as the gate needs to know it."""

    name: str
    effects: tuple[str, ...]
    target: Target
    """What a call with these arguments acts on. A path must be absolute."""
    takes_edits: bool = False
    """Whether the tool can run with edited arguments. If not, a call that a hook edits is denied."""
    holds_result: bool = False
    """Whether the runtime keeps the tool's result from its model until the hooks have run."""
    folder: str | None = None
    """The absolute directory in which the tool's shell commands start, if it is always the same."""


class Host(Protocol):
    """The host's interface for runtimes. When a runtime starts, the transcript ends in a request."""

    @property
    def messages(self) -> MessageList:
        """The transcript so far."""

    @property
    def last_request(self) -> ModelRequest:
        """The next message to send to the model: the prompt, or the results of its calls."""

    async def prepare_step(self) -> ModelRequestParameters:
        """The instructions and tools on offer for the next response. They may change after each step."""

    async def request_model(self) -> ModelResponse:
        """Ask the agent's model, through the hooks, and add its response to the transcript."""

    async def record_response(self, response: ModelResponse) -> ModelResponse:
        """Add a response that the runtime obtained to the transcript. Return it with unique call ids."""

    async def request_reply(self, prompt: str) -> ModelResponse:
        """Ask by copy and paste: a person takes `prompt` to a model, and the reply is added as a response.

        Raises `Suspension` until the reply is there. The prompt must state the format of a reply,
        as those of `compile_prompt` do.
        """

    def permissions(self) -> Mapping[str, Any]:
        """What `PreparedTurnContext.permissions` holds."""

    async def respond(self) -> End | None:
        """Act on the latest response: take its output, or run its calls through the gate.

        If this returns None, send the transcript's last message to the model next. Raises `Suspension` if a
        call has to wait.
        """

    async def authorize(self, response: ModelResponse, tool: BuiltinTool, run: RunBuiltin) -> ToolResultPart:
        """Record a response with one call of the runtime's built-in `tool`, and pass the call to the gate.

        If the call is allowed, its intent is committed and `run` is awaited with the final arguments. `run`
        returns the result, or raises `ToolFailed` or `OutcomeUnknown`. This method returns the result after
        the hooks have run. It raises `Suspension` if the call has to wait. An approval then applies when the
        runtime makes the same call again.
        """

    async def deliver_queued(self) -> bool:
        """Add the messages that were sent while the turn ran to the transcript, and say if there were any.

        `request_model` does this itself. Any other runtime may call it once it has read a step's results,
        and is otherwise run again with those messages when it has given its output.
        """

    async def advance(self, node: AgentNode) -> NodeResult:
        """Take one of the steps above, through the node hooks."""

    def emit(self, event: AgentStreamEvent) -> None:
        """Stream a piece of a response. Pass the whole response to `record_response` afterwards."""


@runtime_checkable
class TurnRuntimeProtocol(Protocol):
    """Runs a prepared turn. See `turnbuckle.runtime.Runtime` for what else a runtime may declare."""

    async def run_turn(self, context: PreparedTurnContext) -> Any:
        """Return the output of the host's `End`, or the text of an answer that the host has not seen."""
