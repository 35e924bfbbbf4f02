"""What a partial binds stays hidden after `functools.update_wrapper` has given it a name."""

import inspect
from functools import partial, update_wrapper, wraps

import pytest

from turnbuckle import Agent
from turnbuckle.capabilities import Hooks, ProcessHistory
from turnbuckle.exceptions import ModelRetry
from turnbuckle.tools import RunContext, Tool, tool


def named(function, *args, **keywords):
    return update_wrapper(partial(function, *args, **keywords), function)


def logged(function):
    return wraps(function)(lambda *args, **keywords: function(*args, **keywords))


def stock(region: str, shop: int, sku: str, **more: str) -> str:
    """Count the stock."""
    return f"{region} {shop} {sku}"


def signed(*args, **keywords):
    return stock(*args, **keywords)


signed.__signature__ = inspect.signature(stock)


class Depot:
    def stock(self, region: str, shop: int, sku: str, **more: str) -> str:
        return stock(region, shop, sku)


BOUND = {
    "plain": partial(stock, "north", 4),
    "by position": named(stock, "north", 4),
    "by keyword": named(stock, region="north", shop=4),
    "both": named(stock, "north", shop=4),
    "twice": named(named(stock, "north"), 4),
    "under a partial": partial(named(stock, "north"), 4),
    "under a decorator": logged(named(stock, "north", 4)),
    "over a decorator": named(logged(stock), "north", 4),
    "with a stated signature": named(signed, "north", 4),
    "a method": named(Depot().stock, "north", 4),
    "an unbound method": named(Depot.stock, Depot(), "north", 4),
    "a tool": named(tool(stock), "north", 4),
}


@pytest.mark.parametrize("function", BOUND.values(), ids=BOUND)
def test_the_model_neither_sees_nor_overrides_what_is_bound(function):
    made = Tool.of(function)
    assert list(made.definition.parameters_json_schema["properties"]) == ["sku"]
    assert made.invoke(None, made.validate({"sku": "K1"})) == "north 4 K1"
    with pytest.raises(ModelRetry, match="region: There is no such argument"):
        made.validate({"sku": "K1", "region": "south"})


def test_a_partial_of_a_helper_keeps_the_parameters_of_the_function_that_it_stands_for():
    def retrying(function, *args, **keywords):
        return function(*args, **keywords)

    made = Tool(update_wrapper(partial(retrying, stock), stock))
    assert made.invoke(None, made.validate({"region": "north", "shop": 4, "sku": "K1"})) == "north 4 K1"


def test_in_a_turn_with_a_context_a_hook_and_a_history_processor():
    seen = set()

    async def count(region: str, ctx: RunContext, sku: str) -> str:
        return f"{region} {ctx.tool_name} {sku}"

    def before_run(label, ctx):
        seen.add(label)

    def process(label, messages):
        seen.add(label)
        return messages

    hooks = Hooks()
    hooks.on.before_run(named(before_run, "hook"))
    capabilities = [hooks, ProcessHistory(named(process, "history"))]
    agent = Agent("test", tools=[named(count, "north")], capabilities=capabilities)
    assert agent.run_sync("Go").output == '{"count":"north count a"}'
    assert seen == {"hook", "history"}
