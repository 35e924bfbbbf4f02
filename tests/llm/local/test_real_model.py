"""Whole turns on a real model: embedded, through llama.cpp's three APIs, and through Ollama."""

import json
import os
import shutil
import socket
import subprocess
import threading

import pytest

from tests.llm.local.real_model import TOOLS, local_model, model_file  # noqa: F401
from turnbuckle import Agent, tool
from turnbuckle.capabilities import Capability
from turnbuckle.cli import main
from turnbuckle.llm.llm import LLM
from turnbuckle.llm.local._engine import engine_for
from turnbuckle.llm.local._weights import DEFAULT
from turnbuckle.messages import PartDeltaEvent
from turnbuckle.turn.pending import ToolApproved

pytestmark = [pytest.mark.model, pytest.mark.timeout(300), pytest.mark.usefixtures("local_model")]

SUPPORT = "You are a customer support assistant."
MODELFILE = '''FROM {path}
PARAMETER num_thread 1
PARAMETER num_ctx 2048
PARAMETER stop <|im_end|>
TEMPLATE """{template}"""
'''
OLLAMA_TEMPLATE = """<|im_start|>system
{{ .System }}

You have access to the following tools:
<tools>{{ .Tools }}</tools>

To use tools, reply in this format and with no other text:
<tool_call>[{"name": "func_name", "arguments": {"argument1": "value1"}}]</tool_call><|im_end|>
{{ range .Messages }}{{ if eq .Role "tool" }}<|im_start|>user
Tool result: {{ .Content }}

From that result, tell me the answer in a plain sentence.<|im_end|>
{{ else if ne .Role "system" }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>[{{ range .ToolCalls -}}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}]</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""


async def assert_round_trip(model, stream):
    asked, deltas = [], []

    def find_order(order_id: str) -> str:
        """Look up an order."""
        asked.append(order_id)
        return "It is in Lisbon."

    agent = Agent(model, instructions=SUPPORT, tools=[find_order], model_settings={"temperature": 0})
    if stream:
        async with agent.run_stream_events("Where is order A-17?") as events:
            async for event in events:
                deltas += [event] if isinstance(event, PartDeltaEvent) else []
        result = event.result
        assert deltas
    else:
        result = await agent.run("Where is order A-17?")
    assert asked == ["A-17"]
    assert "Lisbon" in result.output
    assert result.usage.requests == 2
    assert result.usage.input_tokens > result.usage.output_tokens > 0


either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def test_the_embedded_model_calls_a_tool_and_answers_from_it():
    await assert_round_trip("local", stream=True)


def test_a_follow_up_question_is_looked_up_too():
    def find_order(order_id: str) -> str:
        """Look up an order."""
        return {"A-17": "It is in Lisbon.", "B-2": "It is in Tartu."}[order_id]

    agent = Agent("local", instructions=SUPPORT, tools=[find_order])
    assert "Lisbon" in agent.start("Where is order A-17?")
    assert "Tartu" in agent.chat("And order B-2?")


@either_way
@pytest.mark.parametrize(
    ("provider", "path"), [("openai-chat", "/v1"), ("openai-responses", "/v1"), ("anthropic", "")]
)
async def test_llama_cpps_server(provider, path, stream):
    engine = engine_for(DEFAULT)
    model = LLM(f"{provider}:smollm2", api_base=engine.url.result() + path, api_key=engine.key)
    await assert_round_trip(model, stream)


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_the_live_check_on_llama_cpps_server(provider, monkeypatch, capsys):
    engine = engine_for(DEFAULT)
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"{engine.url.result()}/v1")
        monkeypatch.setenv(f"{vendor}_API_KEY", engine.key)
    status = main(["doctor", "--model", f"{provider}:smollm2", "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["result"] for check in checks] == ["passed"] * 4 + ["unsupported"], checks
    assert status == 0


async def test_it_loads_a_deferred_capability_and_calls_its_tool():
    refunds = Capability(
        id="refunds",
        description="Use for refund eligibility, refund status, or processing a refund.",
        instructions="Always confirm the order ID before issuing a refund.",
        defer_loading=True,
    )

    @refunds.tool_plain
    def refund_status(order_id: str) -> str:
        """Look up the refund status for an order."""
        return f"Order {order_id}: refund issued on Tuesday."

    agent = Agent("local", instructions=SUPPORT, capabilities=[refunds])
    result = await agent.run("What is the refund status of order A-17?")
    responses = result.all_messages()[1::2]
    assert [(call.tool_name, call.args_as_dict()) for reply in responses for call in reply.tool_calls] == [
        ("load_capability", {"id": "refunds"}),
        ("refund_status", {"order_id": "A-17"}),
    ]
    assert "Tuesday" in result.output


async def test_a_refund_waits_for_approval():
    paid = []

    @tool(effects=["payments.refund"], target="order_id")
    def refund(order_id: str, amount: int) -> str:
        """Refund an order."""
        paid.append((order_id, amount))
        return "Refunded, with reference RF-881."

    agent = Agent("local", instructions=SUPPORT, tools=[refund])
    waiting = await agent.run("Refund 40 dollars on order A-17.", session_id="refund")
    assert (waiting.status, paid) == ("suspended", [])
    result = await agent.resume("refund", {waiting.pending[0].id: ToolApproved(by="ops")})
    assert paid == [("A-17", 40)]
    assert "RF-881" in result.output


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    program = shutil.which("ollama", path=TOOLS / "bin")
    if not program:
        pytest.skip("Ollama is missing: run scripts/setup/ollama")
    home = tmp_path_factory.mktemp("ollama")
    (home / "Modelfile").write_text(MODELFILE.format(path=model_file(), template=OLLAMA_TEMPLATE))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    env = {"HOME": str(home), "PATH": os.defpath, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(
        [program, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as server:
        try:
            assert any(b"Listening on" in line for line in server.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            subprocess.run([program, "create", "smollm2"], env=env, cwd=home, check=True, capture_output=True)
            yield f"http://{address}/v1"
        finally:
            server.terminate()
    shutil.rmtree(home)  # it holds a copy of the model


@either_way
async def test_ollama(ollama, stream):
    await assert_round_trip(LLM("ollama:smollm2", api_base=ollama), stream)
