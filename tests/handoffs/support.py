"""Models that follow a script by their place in the turn, so that any process can carry a turn on."""

from turnbuckle import Agent
from turnbuckle.messages import ModelResponse, TextPart, ToolCallPart, UserPromptPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.usage import RequestUsage


def call(name, **args):
    return ToolCallPart(name, args, "")


def scripted(*steps, seen=None):
    """Makes each step's calls in turn, then answers with the last results. A string is an answer."""

    async def answer(messages, info):
        if seen is not None:
            seen.append(messages)
        start = max(i for i, m in enumerate(messages) if any(type(p) is UserPromptPart for p in m.parts))
        done = sum(isinstance(message, ModelResponse) for message in messages[start:])
        step = steps[done] if done < len(steps) else " | ".join(str(p.content) for p in messages[-1].parts)
        parts = [TextPart(step)] if isinstance(step, str) else step if isinstance(step, list) else [step]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=1))

    return FunctionModel(answer)


def caller(target, *, name="boss", task="go", **options):
    """An agent that hands off once and answers with the result."""
    tool = getattr(target, "tool_name", None) or f"transfer_to_{target.name}"
    return Agent(scripted(call(tool, task=task)), name=name, handoffs=[target], **options)


def results(result):
    return [part for message in result.new_messages() for part in message.parts if hasattr(part, "outcome")]
