"""Turnbuckle with its defaults: validation, the gate and receipts are on. OPTIONS picks a variant."""

import gc
import os

import common
from common import INSTRUCTIONS, MAX_STEPS, MODEL, OPTIONS, PROMPT, TOOLS, serve

from turnbuckle import Agent, UsageLimits, tool

LIMITS = UsageLimits(request_limit=MAX_STEPS)


def pass_through_hooks():
    from turnbuckle.capabilities import Hooks

    async def nothing(ctx):
        return None

    async def same_request(ctx, request_context):
        return request_context

    async def same_response(ctx, *, request_context, response):
        return response

    async def same_args(ctx, *, call, tool_def, args):
        return args

    async def same_result(ctx, *, result, **_):
        return result

    async def around_run(ctx, *, handler):
        return await handler()

    async def around_request(ctx, *, request_context, handler):
        return await handler(request_context)

    async def around_tool(ctx, *, call, tool_def, args, handler):
        return await handler(args)

    return Hooks(
        before_run=nothing,
        after_run=same_result,
        run=around_run,
        before_model_request=same_request,
        after_model_request=same_response,
        model_request=around_request,
        after_tool_validate=same_args,
        before_tool_execute=same_args,
        after_tool_execute=same_result,
        tool_execute=around_tool,
    )


def stock(sku: str, warehouse: int) -> str:
    """Count an item in a warehouse."""
    return sku[:20] + common.result


tools = [stock, *TOOLS[1:]] if OPTIONS.get("sync_tools") else TOOLS
tools = [*tools, *(tool(name=f"price_{n}")(common.price) for n in range(OPTIONS.get("more_tools", 0)))]
capabilities = [pass_through_hooks()] if OPTIONS.get("hooks") else []
model, store = OPTIONS.get("model", MODEL), OPTIONS.get("store")
if "gc_threshold" in OPTIONS:
    gc.set_threshold(OPTIONS["gc_threshold"])


def make():
    agent = Agent(model, instructions=INSTRUCTIONS, tools=tools, capabilities=capabilities, store=store)

    async def turn():
        return (await agent.run(PROMPT, usage_limits=LIMITS)).output

    async def named_turn():
        return (await agent.run(PROMPT, session_id=os.urandom(16).hex(), usage_limits=LIMITS)).output

    async def sync_turn():
        return agent.run_sync(PROMPT, usage_limits=LIMITS).output

    async def stream():
        length = 0
        async with agent.run_stream(PROMPT) as response:
            async for delta in response.stream_text(delta=True):
                length += len(delta)
        return length

    return sync_turn if OPTIONS.get("sync") else named_turn if OPTIONS.get("named") else turn, stream


serve(make)
