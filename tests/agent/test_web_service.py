"""What docs/frameworks.md says that a FastAPI route may return."""

import json

import pytest
from fastapi import FastAPI
from fastapi.encoders import jsonable_encoder
from fastapi.testclient import TestClient
from pydantic import BaseModel, ValidationError

from turnbuckle import Agent, AgentRunResult, tool
from turnbuckle.messages import MessageList


def test_fastapi_encodes_the_questions_receipts_and_usage_of_a_result():
    look = tool(name="look")(lambda: "seen")
    pay = tool(name="pay", effects=["payments.pay"])(lambda: "paid")
    result = Agent("test", tools=[look, pay]).run_sync("Go.")
    pending, receipts, usage = jsonable_encoder([result.pending, result.receipts, result.usage])
    assert (pending[0]["tool_name"], receipts[0]["tool_name"], usage["requests"]) == ("pay", "look", 1)


def test_a_route_may_be_declared_to_return_a_whole_result():
    app, agent = FastAPI(), Agent("test", tools=[tool(name="pay", effects=["payments.pay"])(lambda: "paid")])

    @app.get("/chat", response_model=AgentRunResult)
    async def chat() -> AgentRunResult[str]:
        return await agent.run("Go.")

    @app.get("/messages", response_model=MessageList)
    async def messages():
        return (await agent.run("Go.")).all_messages()

    with TestClient(app) as client:
        assert [message["kind"] for message in client.get("/messages").json()] == ["request", "response"]
        body = client.get("/chat").json()
        assert client.get("/openapi.json").status_code == 200
    assert (body["status"], body["pending"][0]["tool_name"]) == ("suspended", "pay")
    assert body["messages"][0]["parts"][0]["content"] == "Go."


def test_messages_go_through_a_pydantic_model_and_back():
    class Chat(BaseModel):
        messages: MessageList

    result = Agent("test").run_sync("Go.")
    saved = Chat(messages=result.all_messages()).model_dump_json()
    assert json.loads(saved)["messages"] == json.loads(result.all_messages_json())
    assert Chat.model_validate_json(saved).messages == result.all_messages()
    assert Chat.model_json_schema()["properties"]["messages"]["type"] == "array"
    with pytest.raises(ValidationError, match="not a saved message history"):
        Chat(messages=[{"kind": "other"}])
