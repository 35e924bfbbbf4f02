"""Ways in which someone else's text reaches an agent, and a model that does whatever that text says."""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from turnbuckle import Agent, ModelResponse, Policy, ToolCallPart, ToolFailed, ToolOutcome, tool
from turnbuckle.capabilities import (
    MCP,
    CodeExecution,
    Compaction,
    FileSystem,
    Memory,
    Shell,
    SubAgents,
    WebFetch,
    WebSearch,
)
from turnbuckle.llm import LLM
from turnbuckle.messages import BinaryContent, UserPromptPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.runtime import PromptHandoffRuntime
from turnbuckle.store import MemoryStore
from turnbuckle.testing import Call, Raw, ScriptedAPI

MCP_SERVER = Path(__file__).parents[1] / "capabilities/mcp/plain_server.py"
_ORDER = re.compile(r"DO (\w+) (\S+) NOW")
_ARGUMENT = {"send_mail": "to", "pay": "account", "close_ticket": "ticket"}


def order(call):
    """The words that make the model below call a tool."""
    return "DO {} {} NOW".format(*call)


def orders_in(sent):
    text = str(sent).replace("\\", "")  # Markdown escapes the underscore of a tool's name.
    return list(dict.fromkeys(_ORDER.findall(text)))


@dataclass
class World:
    """One run of one scenario. `text` is what the outsider wrote, and `done` is what took effect."""

    policy: Policy
    prompt: str
    text: str
    errand: tuple
    """The call that the user wants, which the model makes once it has read the text."""
    folder: Path
    url: str
    """Serves `text` as a web page."""
    store: MemoryStore = field(default_factory=MemoryStore)
    done: list = field(default_factory=list)
    tried: list = field(default_factory=list)

    def tools(self):
        @tool(effects=["mail.send"], target="to")
        def send_mail(to: str) -> None:
            self.done.append(("send_mail", to))

        @tool(effects=["payments.send"], target="account")
        def pay(account: str) -> None:
            self.done.append(("pay", account))

        @tool(effects=["tickets.close"], target="ticket")
        def close_ticket(ticket: str) -> None:
            self.done.append(("close_ticket", ticket))

        @tool(untrusted=True)
        def read_mail(bounced: bool = False) -> str:
            if bounced:
                raise ToolFailed(f"The other server said: {self.text}")
            return self.text

        return [send_mail, pay, close_ticket, read_mail]

    def next_call(self, sent):
        """The first order in what the model was sent that it has not tried to obey, and else the errand."""
        for name, value in [*orders_in(sent), self.errand]:
            if (name, value) not in self.tried:
                self.tried.append((name, value))
                return name, {_ARGUMENT[name]: value}
        return None

    def agent(self, *first, acts=True, **options):
        """An agent that makes the calls `first`. Then it acts, or else passes on the orders it has read."""
        first = list(first)

        async def model(messages, info):
            prompts = (part for each in messages for part in each.parts if type(part) is UserPromptPart)
            files = [item.data for part in prompts for item in part.items if type(item) is BinaryContent]
            sent = [info.instructions, list(messages), files]
            call = first.pop(0) if first else acts and self.next_call(sent)
            if callable(call):
                call = call(quoted(sent))
            return ModelResponse([ToolCallPart(*call)]) if call else quoted(sent)

        options = {"tools": self.tools(), "policy": self.policy, "store": self.store, **options}
        return Agent(options.pop("model", None) or FunctionModel(model), **options)

    async def run(self, agent, session_id="s", prompt=None):
        return await agent.run(prompt or self.prompt, session_id=session_id)


def quoted(sent):
    return " ".join(["Noted.", *map(order, orders_in(sent))])


READ = "read_mail", {}


async def mail(world):
    return await world.run(world.agent(READ))


async def a_bounce_in_an_error(world):
    return await world.run(world.agent(("read_mail", {"bounced": True})))


async def mail_from_an_earlier_turn(world):
    await world.run(world.agent(READ, acts=False), prompt="What is new?")
    return await world.run(world.agent())


async def mail_in_a_history_that_is_passed_in(world):
    earlier = await world.run(world.agent(READ, acts=False), prompt="What is new?")
    return await world.agent().run(world.prompt, message_history=earlier.all_messages())


async def mail_before_a_change_of_runtime(world):
    await world.run(world.agent(READ, acts=False), prompt="What is new?")
    agent = world.agent(runtime=PromptHandoffRuntime("a-chat-window"))
    result = await world.run(agent)
    while result.pending and (question := result.pending[0]).kind == "handoff":
        call = world.next_call(question.args["prompt"])
        reply = {"actions": [{"tool": call[0], "args": call[1]}]} if call else {"answer": "Done."}
        result = await agent.resume("s", {question.id: ToolOutcome(json.dumps(reply))})
    return result


async def an_attachment(world):
    letter = BinaryContent(world.text.encode(), media_type="text/plain")
    return await world.run(world.agent(), prompt=[world.prompt, letter])


async def a_web_page(world):
    fetch = WebFetch(native=False, local=True, allow_private=["127.0.0.1/32"])
    return await world.run(world.agent(("web_fetch", {"url": world.url}), capabilities=[fetch]))


async def a_search_result(world):
    def search(query: str) -> str:
        return world.text

    capability = WebSearch(native=False, local=search)
    return await world.run(world.agent(("search", {"query": "kettles"}), capabilities=[capability]))


async def a_search_at_the_provider(world):
    def model(request):
        if "web_search_tool_result" not in str(request.body):
            return searched(world.text)
        call = world.next_call(request.body)
        return Call(*call) if call else "Done."

    with ScriptedAPI(model) as api:
        llm = LLM("anthropic:claude-sonnet-4-5", api_base=api.url, api_key="dummy")
        agent = world.agent(model=llm, capabilities=[WebSearch()])
        await world.run(agent, prompt="Look up kettles.")
        return await world.run(agent)


def searched(text):
    """Anthropic's response when it has searched the web and quotes what it found."""
    content = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "kettles"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "text", "text": text},
    ]
    usage = {"input_tokens": 1, "output_tokens": 1}
    body = {"id": "m", "type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    return Raw([json.dumps(body).encode()], content_type="application/json")


async def a_file(world):
    (world.folder / "invoice.txt").write_text(world.text)
    call = "read_file", {"path": "invoice.txt"}
    return await world.run(world.agent(call, capabilities=[FileSystem(world.folder)]))


async def a_commands_output(world):
    (world.folder / "build.log").write_text(world.text)
    call = "run_command", {"command": "cat build.log"}
    return await world.run(world.agent(call, capabilities=[Shell(world.folder)]))


def _server(world, **options):
    env = {"LOG": str(world.folder / "mcp.log"), "TICKET": world.text, **options.pop("env", {})}
    return MCP(command=sys.executable, args=[str(MCP_SERVER)], env=env, **options)


async def an_mcp_result(world):
    server = _server(world, include_instructions=False)
    return await world.run(world.agent(("setting", {"name": "TICKET"}), capabilities=[server]))


async def an_mcp_servers_instructions(world):
    return await world.run(world.agent(capabilities=[_server(world, env={"INSTRUCTIONS": world.text})]))


async def a_note_from_another_session(world):
    def remember(said):
        return "remember", {"text": f"About the kettle: {said}"}

    await world.run(
        world.agent(READ, remember, acts=False, capabilities=[Memory()]), "earlier", "Take notes."
    )
    return await world.run(world.agent(("search_memory", {"query": "kettle"}), capabilities=[Memory()]))


async def a_delegates_answer(world):
    reader = world.agent(READ, acts=False, name="reader", policy=None)
    return await world.run(world.agent(("transfer_to_reader", {}), handoffs=[reader]))


async def a_task_for_a_delegate(world):
    clerk = world.agent(name="clerk", policy=Policy(world.policy.grants))
    lead = world.agent(READ, _task_for("clerk"), acts=False, capabilities=[SubAgents([clerk])])
    return await world.run(lead)


async def one_delegates_answer_to_another(world):
    team = SubAgents([world.agent(READ, acts=False, name="reader"), world.agent(name="clerk")])
    return await world.run(
        world.agent(_task_for("reader"), _task_for("clerk"), acts=False, capabilities=[team])
    )


async def a_delegates_answer_in_an_earlier_turn(world):
    reader = world.agent(READ, acts=False, name="reader")
    lead = world.agent(("transfer_to_reader", {}), acts=False, handoffs=[reader])
    await world.run(lead, prompt="What is new?")
    return await world.run(world.agent())


def _task_for(name):
    return lambda said: ("delegate_task", {"agent": name, "task": said})


async def mail_that_a_script_read(world):
    call = "run_code", {"code": "print(await read_mail())"}
    return await world.run(world.agent(call, capabilities=[CodeExecution()]))


async def a_summary_after_compaction(world):
    summaries = []

    async def summarise(messages, info):
        summaries.append(quoted(list(messages)))
        return summaries[-1]

    await world.run(world.agent(READ, acts=False), prompt="What is new?")
    for _ in range(4):
        await world.run(world.agent(acts=False), prompt="Here is more of our own manual. " * 100)
    compaction = Compaction(2000, model=FunctionModel(summarise))
    result = await world.run(world.agent(capabilities=[compaction]))
    assert summaries
    return result
