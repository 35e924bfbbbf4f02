"""What docs/approvals.md says that a FastAPI route may return."""

from fastapi.encoders import jsonable_encoder

from turnbuckle import Agent, tool


def test_fastapi_encodes_the_questions_receipts_and_usage_of_a_result():
    look = tool(name="look")(lambda: "seen")
    pay = tool(name="pay", effects=["payments.pay"])(lambda: "paid")
    result = Agent("test", tools=[look, pay]).run_sync("Go.")
    pending, receipts, usage = jsonable_encoder([result.pending, result.receipts, result.usage])
    assert (pending[0]["tool_name"], receipts[0]["tool_name"], usage["requests"]) == ("pay", "look", 1)
