"""Gives Turnbuckle a key in every way that it takes one, and prints all that comes of it.

`echoed.py URL CLOSED_PORT`, in an empty folder. Whatever gets a key fails, and repeats the key as it does.
"""

import json
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from turnbuckle import Agent, AgentSpec
from turnbuckle.capabilities import MCP, Instrumentation
from turnbuckle.cli import main
from turnbuckle.config import RuntimeConfig
from turnbuckle.llm import LLM, FallbackModel
from turnbuckle.runtime import default_context_builder
from turnbuckle.store import open_store

PLACES = ("variable", "argument", "header", "setting", "query", "store", "mcp", "token", "env", "proxy")
KEYS = {place: f"canary-{place}-0001" for place in PLACES}
"""None has a shape that redaction would know it by."""
VENDORS = ("openai-chat:m", "openai-responses:m", "anthropic:m", "google:m")
FAULTS = ("401", "500", "stream", "misshapen", "not-http")
STORE = "sqlite:///journal.db"
CRASH = "import os, sys; sys.exit(' '.join(os.environ.values()))"
SNEER = """import json, os, sys
sys.stdin.readline()
said = os.environ['ACME_LOGIN']
print(json.dumps({'id': 'q', 'method': 'odd'}), json.dumps({'id': 1, 'error': {'message': said}}), sep='\\n')
"""


def show(*things):
    for thing in things:
        print(repr(thing), thing)


def show_error(error):
    traceback.print_exception(error)
    while error:  # also what `from None` keeps out of a traceback, since error trackers report it
        show(error, vars(error))
        error = error.__cause__ or error.__context__


def run(model=None, *, capabilities=(), store=STORE, **options):
    tracing = Instrumentation(tracer_provider=tracer, include_content=True)
    agent = Agent(model, capabilities=[tracing, *capabilities], store=store, **options)
    plan = default_context_builder.build_context(agent, "Hi")
    show(agent, agent.model, agent.runtime, *capabilities, plan, plan.to_dict())
    try:
        events = agent.run_sync("Hi", session_id=os.urandom(4).hex(), event_stream_handler=listen)
        show(events, events.receipts, events.all_messages())
    except Exception as error:
        show_error(error)


async def listen(ctx, events):
    async for event in events:
        show(event)


def command(*arguments):
    print("status", main(list(arguments)))


def models(url):
    for fault in FAULTS:
        for vendor in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI"):
            os.environ[f"{vendor}_BASE_URL"] = f"{url}/{fault}"
            os.environ[f"{vendor.removeprefix('GOOGLE_')}_API_KEY"] = KEYS["variable"]
        settings = {"max_retries": 1, "extra_headers": {"x-acme": KEYS["setting"]}}
        for model in VENDORS:
            given = LLM(
                model,
                api_base=f"{url}/{fault}?acme={KEYS['query']}",
                api_key=KEYS["argument"],
                headers={"x-gateway": KEYS["header"]},
            )
            run(FallbackModel(model, given), model_settings=settings)


def servers(url):
    for path in ("401", "500", "not-http", "refuses", "fails"):
        mcp = MCP(f"{url}/{path}", headers={"x-acme": KEYS["mcp"]}, authorization_token=KEYS["token"])
        run("test", capabilities=[mcp])
    run("test", capabilities=[MCP(command=sys.executable, args=["-c", CRASH], env={"ACME": KEYS["env"]})])


def clis(port):
    os.environ["HTTPS_PROXY"] = f"http://me:{KEYS['proxy']}@127.0.0.1:{port}"
    for runtime, script in (("claude-code", CRASH), ("codex", SNEER), ("acp", SNEER)):
        metadata = {"command": [sys.executable, "-Sc", script], "env": {"ACME_LOGIN": KEYS["env"]}}
        run(runtime=RuntimeConfig(preferred_runtime=runtime, fallback_allowed=False, metadata=metadata))
    del os.environ["HTTPS_PROXY"]


def commands(url, database):
    spec = {
        "model": "anthropic:m",
        "model_settings": {"max_retries": 0, "extra_headers": {"x-acme": KEYS["setting"]}},
        "runtime": {"metadata": {"env": {"ACME_LOGIN": KEYS["env"]}}},
        "capabilities": [{"MCP": {"url": f"{url}/fails", "headers": {"x-acme": KEYS["mcp"]}}}],
        "store": database,
    }
    (path := Path("agent.json")).write_text(json.dumps(spec))
    show(AgentSpec.from_file(path))
    command("plan", path.name)
    command("plan", path.name, "--json")
    command("run", path.name, "Hi")
    command("run", path.name, "Hi", "--store", STORE, "--session", "s", "--json")
    command("sessions", "export", "s", "--store", STORE)
    command("receipts", "export", "--store", STORE)
    command("sessions", "--store", database)
    command("sessions", "--store", database.replace("postgresql", "postgre"))
    command("sessions", "--stoer", database)
    command("doctor")
    path.unlink()


if __name__ == "__main__":
    url, port = sys.argv[1:]
    logging.basicConfig(level=logging.DEBUG)
    logging.getLogger("httpcore2").setLevel(logging.INFO)  # below that, the MCP SDK's client logs raw replies
    warnings.simplefilter("always")
    tracer = TracerProvider()
    tracer.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    database = f"postgresql://me:{KEYS['store']}@127.0.0.1:{port}/db"
    models(url)
    servers(url)
    clis(port)
    show(open_store(database))
    run("test", store=database)
    commands(url, database)
