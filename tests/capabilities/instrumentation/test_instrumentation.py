"""Spans and metrics, as a collector receives them over OTLP/HTTP."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.capabilities.guardrails.support import Outside
from tests.runtimes.clis.rig import rig  # noqa: F401
from turnbuckle import Agent, BinaryContent, Policy, ToolApproved, tool
from turnbuckle.capabilities import Compaction, Guardrails, Instrumentation
from turnbuckle.exceptions import MissingExtraError, ModelHTTPError
from turnbuckle.llm import LLM
from turnbuckle.messages import ToolCallPart
from turnbuckle.testing import Call, Error, Reply, Usage

MODEL, KEY = "openai-chat:gpt-4o", "sk-" + "canary01" * 3


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def attributes(item):
    return {pair.key: plain(pair.value) for pair in item.attributes}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = {"/v1/traces": [], "/v1/metrics": []}
        self.tracers = TracerProvider()
        self.tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{self.url}/v1/traces")))
        self.meters = MeterProvider(
            [PeriodicExportingMetricReader(OTLPMetricExporter(f"{self.url}/v1/metrics"))]
        )

    def capability(self, **options):
        return Instrumentation(tracer_provider=self.tracers, meter_provider=self.meters, **options)

    def everything(self):
        self.tracers.force_flush()
        self.meters.force_flush()
        return b"".join(body for bodies in self.bodies.values() for body in bodies)

    def spans(self):
        """In the order that they began."""
        self.everything()
        batches = map(ExportTraceServiceRequest.FromString, self.bodies["/v1/traces"])
        spans = [s for b in batches for r in b.resource_spans for scope in r.scope_spans for s in scope.spans]
        by_id = {span.span_id: span for span in spans}
        return [
            SimpleNamespace(
                name=span.name,
                parent=by_id[span.parent_span_id].name if span.parent_span_id else None,
                failed=span.status.code == Status.STATUS_CODE_ERROR,
                has=attributes(span),
                raw=span,
            )
            for span in sorted(spans, key=lambda span: span.start_time_unix_nano)
        ]

    def points(self, name):
        self.everything()
        (resource,) = ExportMetricsServiceRequest.FromString(self.bodies["/v1/metrics"][-1]).resource_metrics
        (metric,) = (m for scope in resource.scope_metrics for m in scope.metrics if m.name == name)
        return [
            (attributes(point), point) for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.tracers.shutdown()
        server.meters.shutdown()
        server.shutdown()


def weigh(crate: str) -> str:
    return f"{crate} is heavy"


def tree(agent, model):
    run, call = f"invoke_agent {agent}", "execute_tool weigh"
    return [
        (run, None),
        (f"chat {model}", run),
        (call, run),
        ("gate_decision weigh", call),
        (f"chat {model}", run),
    ]


async def test_a_native_turn_is_one_trace_with_the_conventional_names(api, collector):
    usage = Usage(7, 3)
    api.add(Reply(calls=[Call("weigh", {"crate": "oak"}, "c1")], usage=usage), Reply("Sturdy.", usage=usage))
    agent = Agent(
        MODEL,
        name="dock",
        tools=[weigh],
        model_settings={"temperature": 0.5},
        capabilities=[collector.capability()],
    )
    await agent.run("Weigh the oak", session_id="s")
    spans = run, chat, call, gate, _ = collector.spans()
    assert [(span.name, span.parent) for span in spans] == tree("dock", "gpt-4o")
    assert chat.raw.kind == Span.SPAN_KIND_CLIENT
    assert (
        chat.has.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.temperature": 0.5,
            "gen_ai.response.model": "gpt-4o",
            "gen_ai.response.finish_reasons": ["tool_call"],
            "gen_ai.usage.input_tokens": 7,
            "gen_ai.conversation.id": "s",
        }.items()
    )
    assert (run.has["gen_ai.usage.output_tokens"], run.has["turnbuckle.turn.status"]) == (6, "completed")
    assert (call.has["gen_ai.tool.call.id"], gate.has["turnbuckle.gate.verdict"]) == ("c1", "allow")
    conventional = [value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")]
    assert all(key in conventional or key.startswith("turnbuckle.") for span in spans for key in span.has)
    assert not any(word in collector.everything() for word in (b"oak", b"heavy", b"Sturdy"))
    assert [request.stream for request in api.requests] == [False, False]


async def test_a_runtime_that_records_its_responses_gives_the_same_trace_and_metrics(collector):
    runtime = Outside(ToolCallPart("weigh", {"crate": "oak"}), ["Heavy."])
    await Agent(runtime=runtime, name="dock", tools=[weigh], capabilities=[collector.capability()]).run("Go")
    spans = collector.spans()
    assert sorted((span.name, span.parent or "") for span in spans) == sorted(
        (n, p or "") for n, p in tree("dock", "far-1")
    )
    assert spans[-1].raw.start_time_unix_nano >= spans[-2].raw.end_time_unix_nano
    tokens = {
        has["gen_ai.token.type"]: point.sum for has, point in collector.points("gen_ai.client.token.usage")
    }
    assert tokens == {"input": 14, "output": 6}
    counts = {
        has["gen_ai.operation.name"]: p.count
        for has, p in collector.points("gen_ai.client.operation.duration")
    }
    assert counts == {"invoke_agent": 1, "chat": 2, "execute_tool": 1}
    assert [point.as_int for _, point in collector.points("turnbuckle.gate.decisions")] == [1]


@pytest.mark.slow
async def test_a_guarded_turn_on_each_agent_cli_is_one_trace(rig, collector):  # noqa: F811
    def owner(crate: str) -> str:
        return "lee@example.org"

    rig.api.add(rig.call("owner", crate="oak"), Reply(["Ask pat@exa", "mple.org today"]))
    capabilities = [collector.capability(include_content=True), Guardrails(mask="email", max_turn_cost=1)]
    async with rig.agent(tools=[owner], capabilities=capabilities).run_stream(
        "I am kim@example.org"
    ) as stream:
        assert "".join([delta async for delta in stream.stream_text(delta=True)]) == "Ask [email] today"
    assert rig.heard().count("[email]") == 2
    spans = collector.spans()
    assert sorted((span.name.split()[0], span.parent or "") for span in spans) == [
        ("chat", "invoke_agent"),
        ("chat", "invoke_agent"),
        ("execute_tool", "invoke_agent"),
        ("gate_decision", "execute_tool owner"),
        ("invoke_agent", ""),
    ]
    assert spans[0].has["gen_ai.usage.input_tokens"] == 20
    assert not any(name in collector.everything() for name in (b"kim@", b"lee@"))


async def test_streaming_is_not_held_back(api, collector):
    heard = threading.Event()

    def words():
        yield "Very "
        assert heard.wait(30)
        yield "heavy."

    api.add(Reply(words()))
    async with Agent(MODEL, capabilities=[collector.capability()]).run_stream("Go") as stream:
        async for _ in stream.stream_text(delta=True):
            heard.set()
    assert collector.spans()[1].has["gen_ai.request.stream"] is True


async def test_waiting_and_denial_are_not_errors(collector):
    tools = [tool(weigh, requires_approval=True), tool(weigh, name="scrap", effects="crate.scrap")]
    agent = Agent(
        "test", tools=tools, policy=Policy(deny=["crate.scrap"]), capabilities=[collector.capability()]
    )
    asked = await agent.run("Go")
    await agent.resume(asked.session_id, {asked.pending[0].id: ToolApproved()})
    spans = collector.spans()
    assert not any(span.failed for span in spans)
    assert [s.has["turnbuckle.turn.status"] for s in spans if not s.parent] == ["suspended", "completed"]
    assert sorted(s.has["turnbuckle.gate.verdict"] for s in spans if "gate" in s.name) == [
        "allow",
        "ask",
        "deny",
    ]


async def test_handoffs_nest_and_concurrent_runs_do_not_mix(api, collector):
    api.respond(lambda r: Call("transfer_to_helper", {}) if r.tools and not r.tool_results else "Done.")
    traced = collector.capability()
    agent = Agent(
        MODEL,
        name="dock",
        handoffs=[Agent(MODEL, name="helper", capabilities=[traced])],
        capabilities=[traced],
    )
    await asyncio.gather(*(agent.run("Go") for _ in range(3)))
    spans = collector.spans()
    traces = [
        [(s.name, s.parent) for s in spans if s.raw.trace_id == id] for id in {s.raw.trace_id for s in spans}
    ]
    assert [len(trace) for trace in traces] == [7] * 3
    for trace in traces:
        assert ("invoke_agent helper", "execute_tool transfer_to_helper") in trace
        assert ("chat gpt-4o", "invoke_agent helper") in trace


async def test_a_summarising_request_has_its_span(api, collector):
    api.add("x " * 4000, "Summary.", "Done.")
    agent = Agent(MODEL, capabilities=[collector.capability(), Compaction(2400, model="anthropic:claude-x")])
    api.respond(lambda request: "Done.")
    await agent.achat("Start")
    await agent.achat("Finish")
    assert ("chat claude-x", "invoke_agent") in [(span.name, span.parent) for span in collector.spans()]


async def test_content_is_opt_in_redacted_and_masked(api, collector):
    api.add(Call("weigh", {"crate": f"oak {KEY}"}), f"Use {KEY}")
    guard = Guardrails(mask="email", mask_in="prompts")
    agent = Agent(
        MODEL,
        instructions=f"Key: {KEY}",
        tools=[weigh],
        capabilities=[collector.capability(include_content=True), guard],
    )
    await agent.run([f"I am kim@example.org, {KEY}", BinaryContent(b"PIXELS", "image/png")])
    run, _, call, _, chat = collector.spans()
    messages = json.loads(chat.has["gen_ai.input.messages"])
    assert [message["role"] for message in messages] == ["user", "assistant", "tool"]
    assert messages[0]["parts"][0] == {"type": "text", "content": "I am [email], [redacted]"}
    assert call.has["gen_ai.tool.call.result"] == "oak [redacted] is heavy"
    assert json.loads(run.has["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Use [redacted]"
    assert not any(word in collector.everything() for word in (b"canary", b"kim@", b"PIXELS", b"UElYRUxT"))


@pytest.mark.parametrize("include_content", [False, True])
async def test_errors_are_marked_and_carry_no_key(api, collector, include_content):
    def leak() -> str:
        raise OSError(f"the oak scale refused {KEY}")

    api.add(Error(404, "No model for canary-0001"), Call("leak", {}))
    model = LLM(MODEL, api_key="canary-0001")
    agent = Agent(model, tools=[leak], capabilities=[collector.capability(include_content=include_content)])
    for error in (ModelHTTPError, OSError):
        with pytest.raises(error):
            await agent.run("Go")
    failed = [span for span in collector.spans() if span.failed]
    assert [span.has["error.type"] for span in failed] == ["ModelHTTPError"] * 2 + ["OSError"] * 2
    assert "404" in failed[1].raw.status.message
    assert b"canary" not in collector.everything()
    assert (b"oak scale" in collector.everything()) is include_content


@pytest.mark.slow
def test_a_spec_exports_by_the_standard_variables_and_loads_the_library_only_then(collector):
    program = (
        "import sys; from turnbuckle import Agent; from turnbuckle.capabilities import Instrumentation\n"
        "assert 'opentelemetry' not in sys.modules\n"
        "spec = {'model': 'test', 'capabilities': [{'Instrumentation': {'otlp': True}}]}\n"
        "Agent.from_spec(spec).run_sync('Go')"
    )
    env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
    assert [span.name for span in collector.spans()] == ["invoke_agent", "chat test"]
    assert collector.points("gen_ai.client.token.usage")


async def test_a_deferred_one_traces_runs_from_the_turn_after_its_load(api, collector):
    api.add(Call("load_capability", {"id": "trace"}), "Loaded.", "Done.")
    agent = Agent(MODEL, capabilities=[collector.capability(id="trace", defer_loading=True)])
    await agent.achat("Load it")
    await agent.achat("Go")
    assert [span.name for span in collector.spans()] == ["invoke_agent", "chat gpt-4o"]


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "turnbuckle.capabilities._instrumentation.tracing", raising=False)
    with pytest.raises(MissingExtraError, match=r"turnbuckle\[otel\]"):
        Instrumentation()
