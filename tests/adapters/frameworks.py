"""One small agent in each framework. Its model makes the call that it is given, then repeats the result.

`run` and `resume` return that result, or PAUSED. `resume` says "approved" in the framework's own way.
Run as a script, it is a process that is killed inside its tool.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

PAUSED = "paused"


class Shop:
    def __init__(self, folder):
        self.book = Path(folder) / "refunds.txt"
        self.book.touch()
        self.after_refund = lambda: None

        def refund(order_id: str, amount: int, note: str = "") -> str:
            """Refund an order."""
            with self.book.open("a") as book:
                print(order_id, amount, file=book)
            self.after_refund()
            return f"refunded {amount}"

        self.refund = refund

    @property
    def refunds(self):
        return self.book.read_text().splitlines()


class LangChain:
    def __init__(self, gate, shop):
        from langchain.agents import create_agent
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult
        from langgraph.checkpoint.memory import InMemorySaver

        from turnbuckle.adapters.langchain import GateMiddleware

        class Model(BaseChatModel):
            _llm_type = "scripted"

            def bind_tools(self, tools, **options):
                return self

            def _generate(self, messages, *rest, **options):
                last = messages[-1]
                reply = AIMessage(last.text)
                if last.type == "human":
                    reply = AIMessage(
                        "", tool_calls=[{"name": "refund", "args": json.loads(last.text), "id": "1"}]
                    )
                return ChatResult(generations=[ChatGeneration(message=reply)])

        middleware = [GateMiddleware(gate)]
        self.agent = create_agent(Model(), [shop.refund], middleware=middleware, checkpointer=InMemorySaver())

    def run(self, **args):
        return self._result({"messages": [json.dumps(args)]})

    def resume(self):
        from langgraph.types import Command

        return self._result(Command(resume="approved"))

    def _result(self, given):
        state = self._invoke(given, {"configurable": {"thread_id": "ticket"}})
        return PAUSED if "__interrupt__" in state else state["messages"][-1].text

    def _invoke(self, *given):
        return self.agent.invoke(*given)


class AsyncLangChain(LangChain):
    def _invoke(self, *given):
        return asyncio.run(self.agent.ainvoke(*given))


class PydanticAI:
    def __init__(self, gate, shop, **options):
        from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        from turnbuckle.adapters.pydantic_ai import GateCapability

        def model(messages, info):
            last = messages[-1].parts[-1]
            if last.part_kind == "user-prompt":
                return ModelResponse([ToolCallPart("refund", last.content, "1")])
            return ModelResponse([TextPart(str(last.content))])

        self.agent = Agent(
            FunctionModel(model),
            tools=[shop.refund],
            output_type=[str, DeferredToolRequests],
            capabilities=[GateCapability(gate)],
            **options,
        )

    def run(self, **args):
        return self._result(json.dumps(args), conversation_id="ticket")

    def resume(self):
        answers = self.paused.output.build_results(approve_all=True)
        return self._result(None, message_history=self.paused.all_messages(), deferred_tool_results=answers)

    def _result(self, prompt, **options):
        result = asyncio.run(self.agent.run(prompt, **options))
        if isinstance(result.output, str):
            return result.output
        self.paused = result
        return PAUSED


class OpenAIAgents:
    def __init__(self, gate, shop):
        from agents import Agent, function_tool

        from turnbuckle.adapters.openai_agents import gate_tools

        self.agent = Agent("shop", tools=gate_tools(gate, [function_tool(shop.refund)], session="ticket"))

    def run(self, **args):
        return asyncio.run(self._result(json.dumps(args)))

    def resume(self):
        async def resume():
            from agents import RunState

            state = await RunState.from_json(self.agent, self.paused)
            for interruption in state.get_interruptions():
                state.approve(interruption)
            return await self._result(state)

        return asyncio.run(resume())

    async def _result(self, given):
        from agents import OpenAIResponsesModel, RunConfig, Runner
        from openai import AsyncOpenAI

        from turnbuckle.testing import Call, ScriptedAPI

        def model(request):
            if request.tool_results:
                return request.tool_results[-1]
            return Call("refund", request.user_texts[-1], id=f"call_{os.urandom(4).hex()}")

        with ScriptedAPI(model) as api:
            async with AsyncOpenAI(base_url=f"{api.url}/v1", api_key="dummy") as client:
                config = RunConfig(model=OpenAIResponsesModel("gpt-5.5", client), tracing_disabled=True)
                result = await Runner.run(self.agent, given, run_config=config)
        if not result.interruptions:
            return result.final_output
        self.paused = result.to_state().to_json()
        return PAUSED


if __name__ == "__main__":
    from turnbuckle.gate import Gate
    from turnbuckle.policy import Policy

    framework, folder = sys.argv[1:]
    shop = Shop(folder)
    shop.after_refund = lambda: os.kill(os.getpid(), signal.SIGKILL)
    gate = Gate(Policy.from_file(f"{folder}/policy.yaml"), store=f"{folder}/gate.db")
    globals()[framework](gate, shop).run(order_id="A-17", amount=50)
