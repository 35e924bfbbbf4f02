"""Order and recovery, over random stacks of capabilities, against a model that is plain recursion."""

import asyncio
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.hooks.support import Script, call, says
from turnbuckle import Agent, SkipModelRequest, SkipToolExecution
from turnbuckle.capabilities import (
    AbstractCapability,
    CombinedCapability,
    DynamicCapability,
    Hooks,
    WrapperCapability,
)
from turnbuckle.hooks._table import POINTS
from turnbuckle.models.function import FunctionModel

LAYER = st.fixed_dictionaries(
    {},
    optional={
        "wrap": st.sampled_from(["pass", "pass", "pass", "twice", "catch", "answer", "skip"]),
        "before": st.sampled_from(["pass"] * 6 + ["raise", "skip"]),
        "error": st.sampled_from(["pass", "raise", "recover"]),
        "after": st.sampled_from(["pass"] * 5 + ["raise"]),
    },
)


class Boom(Exception):
    pass


class Skip(Exception):
    pass


def expected(layers, step_fails, log):
    def having(phase, order=1):
        return [(n, layer[phase]) for n, layer in list(enumerate(layers))[::order] if phase in layer]

    def step():
        log.append("step")
        if not step_fails:
            return "step"
        error = "step"
        for n, does in having("error", -1):
            log.append(f"error {n} sees {error}")
            if does == "recover":
                return f"error {n}"
            error = f"error {n}" if does == "raise" else error
        raise Boom(error)

    def core():
        for n, does in having("before"):
            log.append(f"before {n}")
            if does == "skip":
                return f"before {n}"
            if does == "raise":
                raise Boom(f"before {n}")
        result = step()
        for n, does in having("after", -1):
            log.append(f"after {n}")
            if does == "raise":
                raise Boom(f"after {n}")
            result += f", after {n}"
        return result

    def wrapped(wraps):
        if not wraps:
            return core()
        (n, does), *rest = wraps
        log.append(f"wrap {n}")
        if does == "skip":
            raise Skip(f"wrap {n}")
        try:
            results = [wrapped(rest) for _ in range({"twice": 2, "answer": 0}.get(does, 1))]
        except Boom:
            if does != "catch":
                raise
            results = []
        return ", ".join([*results, f"wrap {n}"])

    try:
        return wrapped(having("wrap"))
    except Skip as skipped:
        return str(skipped)


@dataclass
class Stage:
    name: str
    value: str
    result: str
    skip: type
    box: object
    unbox: object


STAGES = [
    Stage("model_request", "request_context", "response", SkipModelRequest, says, lambda r: r.text),
    Stage("tool_execute", "args", "result", SkipToolExecution, str, str),
]


def hooks_of(stage, n, layer, log):
    def act(phase, note=""):
        log.append(f"{phase} {n}{note}")
        if layer[phase] == "raise":
            raise Boom(f"{phase} {n}")
        if layer[phase] == "skip":
            raise stage.skip(stage.box(f"{phase} {n}"))

    def before(ctx, **values):
        act("before")
        return values[stage.value]

    async def after(ctx, **values):
        act("after")
        return stage.box(f"{stage.unbox(values[stage.result])}, after {n}")

    def error(ctx, *, error, **_):
        act("error", f" sees {error}")
        if layer["error"] == "pass":
            raise error
        return stage.box(f"error {n}")

    async def wrap(ctx, *, handler, **values):
        act("wrap")
        times = {"twice": 2, "answer": 0}.get(layer["wrap"], 1)
        try:
            results = [stage.unbox(await handler(values[stage.value])) for _ in range(times)]
        except Boom:
            if layer["wrap"] != "catch":
                raise
            results = []
        return stage.box(", ".join([*results, f"wrap {n}"]))

    functions = {"before": before, "after": after, "error": error, "wrap": wrap}
    points = (point for point in POINTS.values() if point.stage and point.stage.name == stage.name)
    return {point: functions[point.phase] for point in points if point.phase in layer}


def stacked(layers, forms):
    stack = []
    for hooks, form in zip(layers, forms, strict=False):
        if form == "same Hooks" and stack and isinstance(stack[-1], Hooks):
            for point, function in hooks.items():
                getattr(stack[-1].on, point.name)(function)
            continue
        made = Hooks(**{point.name: function for point, function in hooks.items()})
        if form == "methods":
            made = type(
                "Custom", (AbstractCapability,), {p.method: staticmethod(f) for p, f in hooks.items()}
            )()
        elif form == "combined":
            made, stack = CombinedCapability([*stack, made]), []
        elif form == "wrapped":
            made = WrapperCapability(made)
        elif form == "dynamic":
            made = DynamicCapability(lambda ctx, made=made: made)
        stack.append(made)
    return stack


FORMS = st.sampled_from(["same Hooks", "same Hooks", "methods", "combined", "wrapped", "dynamic"])


def outcome(function):
    try:
        return function()
    except Boom as error:
        return f"failed in {error}"


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
@settings(max_examples=400)
@given(st.lists(LAYER, max_size=5), st.lists(FORMS, min_size=5, max_size=5), st.booleans())
def test_random_stacks_behave_as_the_reference_model(stage, layers, forms, step_fails):
    log, wanted = [], []

    async def step() -> str:
        log.append("step")
        if step_fails:
            raise Boom("step")
        return "step"

    async def model(messages, info):
        return await step()

    stack = stacked([hooks_of(stage, n, layer, log) for n, layer in enumerate(layers)], forms)
    script = Script(call("step"), "done")

    def run():
        if stage.name == "model_request":
            return asyncio.run(Agent(FunctionModel(model), capabilities=stack).run("Go.")).output
        asyncio.run(Agent(script, tools=[step], capabilities=stack).run("Go."))
        return script.heard[-1]

    assert outcome(run) == outcome(lambda: expected(layers, step_fails, wanted))
    assert log == wanted
