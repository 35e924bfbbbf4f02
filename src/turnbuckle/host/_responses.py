"""Acting on a model's response: taking its output, running its calls, or sending it back."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from turnbuckle.exceptions import (
    ContentFilterError,
    ModelEmptyResponseError,
    ModelRetry,
    TurnbuckleWarning,
    UnexpectedModelBehavior,
)
from turnbuckle.host._cli_tools import is_marked, settle_orphaned_call
from turnbuckle.host._compiled import BoundTool
from turnbuckle.host._history import without_files
from turnbuckle.host._step_plan import StepPlan
from turnbuckle.messages import (
    FinalResultEvent,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
)
from turnbuckle.models._answers import mistake_in
from turnbuckle.turn.nodes import End, FinalResult
from turnbuckle.turn.result import ACCEPTED
from turnbuckle.turn.run_context import RunContext

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn

_CUT_OFF = "The call was cut off by the output token limit and was not run. Make it again, shorter."


async def respond(turn: Turn, builtin: BoundTool | None = None) -> End | None:
    """Act on the latest response. `builtin` stands in for the runtime's own tool, if it calls one."""
    response = turn.latest
    if turn.end or not isinstance(response, ModelResponse):
        return turn.end
    if response.finish_reason == "content_filter":
        who = response.model_name or "The model"
        raise ContentFilterError(f"{who} withheld its answer. {response.text or ''}".strip())
    plan = await turn.plan_step()
    if calls := response.tool_calls:
        if is_marked(response):
            builtin = builtin or await settle_orphaned_call(turn.session, turn.tool_step, calls[0])
            plan = replace(plan, bound_tools={builtin.tool.name: builtin})
        await _respond_to_calls(turn, response, calls, plan)
    elif response.finish_reason == "paused":
        turn.events.release(response)
    else:
        await _respond_to_text(turn, response, plan)
    if turn.events.listening:
        if turn.end:
            turn.events.emit(FinalResultEvent(turn.end.data.tool_name, turn.end.data.tool_call_id))
        await turn.events.settle()
    return turn.end


async def _respond_to_text(turn: Turn, response: ModelResponse, plan: StepPlan) -> None:
    text = response.text or ""
    if mistake := mistake_in(response, plan.parameters):
        await send_back(turn, ModelRetry(mistake))
        return
    if (not text or text.isspace()) and not response.files:
        problem = "reasoning only, and no answer" if response.thinking else "an empty response"
        if response.finish_reason == "length":
            raise ModelEmptyResponseError(
                f"The model gave {problem} within its token limit. Raise max_tokens."
            )
        if turn.output_retries >= turn.compiled.config.output_retries:
            raise ModelEmptyResponseError(f"The model gave {problem}, also when it was asked again.")
        await send_back(turn, ModelRetry(f"You gave {problem}. Give your answer."))
        return
    try:
        output = await turn.compiled.output.from_text(text, _output_ctx(turn), turn.active.chains)
    except ModelRetry as retry:
        await send_back(turn, retry)
        return
    if response.finish_reason == "length":
        warnings.warn(
            f"The answer of {response.model_name or 'the model'} was cut off at its output limit, "
            "so result.truncated is True. Raise max_tokens.",
            TurnbuckleWarning,
            stacklevel=2,
        )
    if isinstance(output, str) or not turn.active.holds_stream:  # a check may have changed a typed output
        turn.events.release(response, output if isinstance(output, str) else None)
    turn.end = End(FinalResult(output))


async def _respond_to_calls(
    turn: Turn, response: ModelResponse, calls: list[ToolCallPart], plan: StepPlan
) -> None:
    ordinary, finals = calls, []
    if output_tools := plan.parameters.output_tools:
        names = [tool.name for tool in output_tools]
        ordinary = [call for call in calls if call.tool_name not in names]
        finals = [call for call in calls if call.tool_name in names]
    if not finals:
        turn.events.release(response)
    known = turn.session.state.calls
    if new := sum(call.tool_call_id not in known for call in ordinary):
        turn.setup.limits.check_before_tool_calls(turn.ctx.usage, new)
        turn.ctx.usage.tool_calls += new
    last = calls[-1]
    if response.finish_reason == "length" and last in ordinary and last.tool_call_id not in known:
        await turn.tool_step.finish(RetryPromptPart(_CUT_OFF, last.tool_name, last.tool_call_id))
    results = await turn.tool_step.run(ordinary, plan.bound_tools, turn.active.chains, turn.ctx)
    if results is None:
        # Calls after a waiting call have not begun, and are counted when the turn resumes.
        turn.ctx.usage.tool_calls -= sum(call.tool_call_id not in known for call in ordinary)
        await turn.session.flush()
        raise turn.suspend()
    answers = [await _take_output(turn, call) for call in finals] if finals else []
    parts = results
    if answers:
        by_id = {result.tool_call_id: result for result in (*results, *answers)}
        parts = [by_id[call.tool_call_id] for call in calls]
    if not turn.runner.features.multi_modal:
        parts = [without_files(part) for part in parts]
    await turn.add(ModelRequest(parts, run_id=turn.ctx.run_id))
    if turn.end is None:
        turn.tool_step.count_retries(results, plan.bound_tools)
        if answers:
            _count_output_retry(turn, answers[-1].content)


async def _take_output(turn: Turn, call: ToolCallPart) -> ToolResultPart:
    name, call_id = call.tool_name, call.tool_call_id
    if turn.end:
        return ToolReturnPart(name, "Not used: the answer was already given.", call_id)
    try:
        output = await turn.compiled.output.from_call(call, _output_ctx(turn), turn.active.chains)
    except ModelRetry as retry:
        return RetryPromptPart(retry.message, name, call_id)
    turn.end = End(FinalResult(output, name, call_id))
    return ToolReturnPart(name, ACCEPTED, call_id)


def _output_ctx(turn: Turn) -> RunContext[Any]:
    return replace(turn.ctx, retry=turn.output_retries, max_retries=turn.compiled.config.output_retries)


async def send_back(turn: Turn, retry: ModelRetry, rejected: ModelResponse | None = None) -> None:
    """Tell the model what was wrong, in one commit with a rejected response so its calls never run."""
    calls = rejected.tool_calls if rejected else []
    parts = [RetryPromptPart(retry.message, call.tool_name, call.tool_call_id) for call in calls]
    request = ModelRequest(parts or [RetryPromptPart(retry.message)], run_id=turn.ctx.run_id)
    await turn.add(*filter(None, [rejected]), request)
    _count_output_retry(turn, retry.message)


def _count_output_retry(turn: Turn, problem: str) -> None:
    turn.output_retries += 1
    if turn.output_retries > (limit := turn.compiled.config.output_retries):
        raise UnexpectedModelBehavior(
            f"Exceeded maximum retries ({limit}) for output validation. "
            f"The last problem: {problem:.500} Raise retries= to give the model more tries."
        )


def restore_retries(turn: Turn) -> None:
    """Count the mistakes that the model made before the turn waited or crashed."""
    output_tools = {tool.name for tool in turn.compiled.output.tools}
    for message in turn.session.state.messages[turn.session.state.turn_start :]:
        parts = [part for part in message.parts if isinstance(part, ToolResultPart)]
        results = [part for part in parts if part.tool_name and part.tool_name not in output_tools]
        turn.tool_step.tally_retries(results, None)
        answers = (part for part in parts if not part.tool_name or part.tool_name in output_tools)
        turn.output_retries += any(type(part) is RetryPromptPart for part in answers)
