"""A value of the wrong kind is refused where it is given, and not by whatever trips over it later."""

import pytest

from turnbuckle import (
    LLM,
    Agent,
    RuntimeCapabilityMatrix,
    SkipModelRequest,
    UsageLimits,
    UserError,
    validate_capabilities,
)
from turnbuckle.capabilities import Hooks, Thinking
from turnbuckle.runtime import set_global_resolver
from turnbuckle.runtime.resolve import DefaultRuntimeResolver
from turnbuckle.testing import Hold, Reply


def run(**options):
    return Agent("test").run_sync("Hello", **options)


def hooked(edit):
    return run(capabilities=[Hooks(before_model_request=lambda ctx, request: edit(request))])


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Agent("test", role="Editor"), "Use instructions="),
        (lambda: Agent("test", outputtype=int), "Did you mean 'output_type'"),
        (lambda: Agent("test", tools=print), "tools= takes a list"),
        (lambda: Agent("test", capabilities=Thinking()), "capabilities= takes a list"),
        (lambda: Agent("test", handoffs=Agent("test")), "handoffs= takes a list"),
        (lambda: Agent("test", model_settings=lambda ctx: {}), "Model settings are a dict"),
        (lambda: Agent("test").chat("Hello", session_id="s"), "Unknown keyword 'session_id'"),
        (lambda: run(message_history=run()), "message_history= takes a list"),
        (lambda: run(usage_limits={"request_limit": 2}), "usage_limits= takes UsageLimits"),
        (lambda: run(delivery=print), "delivery= takes DeliveryChannels"),
        (lambda: run(model_settings={"max_retries": "2"}), "'max_retries' takes int, not str"),
        (lambda: LLM("vllm:m", api_key=b"dummy"), "takes the key as text"),
        (lambda: UsageLimits(request_limit="2"), "request_limit is a number"),
        (lambda: SkipModelRequest("a cached answer"), "takes a ModelResponse"),
        (lambda: set_global_resolver(DefaultRuntimeResolver), "takes an instance"),
        (lambda: hooked(lambda request: setattr(request, "model", "gpt-4o")), "such as LLM"),
        (lambda: hooked(lambda request: setattr(request, "model_settings", {"sed": 1})), "mean 'seed'"),
    ],
)
def test_the_error_names_what_to_write(mistake, said):
    with pytest.raises(UserError, match=said):
        mistake()


def test_editing_messages_in_place_says_what_to_do():
    with pytest.raises(TypeError, match="Make a new list"):
        hooked(lambda request: request.messages.pop())


def test_what_is_clear_is_accepted(api):
    api.add("Hello.")
    unset = {"max_retries": None, "extra_headers": None, "extra_body": None}
    assert Agent("gpt-4o", model_settings=unset).start("Hello") == "Hello."
    assert validate_capabilities(RuntimeCapabilityMatrix(basic_chat=True), "basic_chat")


async def test_asking_a_stream_that_was_left_for_its_output_does_not_cancel_the_caller(api):
    api.add(Reply("It has", then=Hold()))
    async with Agent("gpt-4o").run_stream("Where is it?") as stream:
        pass
    with pytest.raises(UserError, match="before leaving"):
        await stream.get_output()


def test_one_stop_sequence_is_sent_as_a_list(api):
    api.add("Hello.")
    Agent("claude-sonnet-4-5", model_settings={"stop_sequences": "END"}).start("Hello")
    assert api.requests[0].body["stop_sequences"] == ["END"]


def test_a_header_name_that_would_break_the_request_is_refused_unseen(api):
    with pytest.raises(UserError, match="header name") as caught:
        Agent(LLM("vllm:m", headers={"Authorization: Bearer canary": ""})).start("Hello")
    assert ("canary" in str(caught.value), api.requests) == (False, [])
