"""An agent inside real Django, Celery, Flask, gevent and notebook processes."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest

pytestmark = pytest.mark.slow

EXPECTED = {
    "output": {
        "totals": [{"total": 5}, {"total": 7}],
        "orders": {"all": ["5 from Ann", "7 from Ann"]},
        "count": 2,
    },
    "left_open": 0,
}
FILL = """
import django, django.core.management
django.setup()
django.core.management.call_command("migrate", run_syncdb=True)
from shop.models import Customer
ann = Customer.objects.create(name="Ann")
for total in (5, 7):
    ann.order_set.create(total=total)
"""


def python(*arguments, env=None):
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The environment of a Django project with two orders."""
    folder = tmp_path_factory.mktemp("shop")
    for name in ("queue", "results"):
        (folder / name).mkdir()
    env = os.environ | {
        "SHOP": str(folder),
        "PYTHONPATH": str(Path(__file__).parent),
        "DJANGO_SETTINGS_MODULE": "shop.settings",
    }
    python("-c", FILL, env=env)
    return env


@contextmanager
def running(command, env):
    with subprocess.Popen([sys.executable, "-m", *command.split()], env=env) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def serving(command, env):
    """Gives a function that gets a page as JSON."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def get(page):
        with urlopen(f"http://127.0.0.1:{port}/{page}", timeout=60) as response:
            return json.load(response)

    with running(command.format(port=port), env) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield get


@pytest.mark.parametrize(
    ("command", "pages"),
    [
        ("django runserver --noreload 127.0.0.1:{port}", ["sync", "async", "sync"]),
        (
            "uvicorn --factory django.core.asgi:get_asgi_application --port {port}",
            ["async", "bridged", "async"],
        ),
    ],
    ids=["wsgi", "asgi"],
)
def test_an_agent_queries_inside_djangos_views(shop, command, pages):
    with serving(command, shop) as get:
        assert list(map(get, pages)) == [EXPECTED] * 3


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_an_agent_queries_inside_a_celery_worker(shop, pool):
    caller = """
import json
from shop.tasks import ask
print(json.dumps([each.get(80, interval=0.05)["output"] for each in [ask.delay() for _ in range(4)]]))
"""
    worker = f"celery -A shop.tasks worker --pool {pool} --concurrency 2 --without-mingle --without-gossip"
    with running(worker, shop | {"WARM_UP": "1"}):
        assert json.loads(python("-c", caller, env=shop)) == [EXPECTED["output"]] * 4


def test_each_flask_request_is_seen_by_its_own_tools(tmp_path):
    (tmp_path / "site_.py").write_text("""
import json, threading
from flask import Flask, request
from turnbuckle import Agent

app, agent, everyone = Flask(__name__), Agent("test"), threading.Barrier(3)

@agent.tool_plain
def visitor() -> str:
    everyone.wait(50)
    return request.args["name"]

@app.get("/")
def index():
    return json.loads(agent.run_sync("Who am I?").output)
""")
    command = f"flask --app {tmp_path / 'site_.py'} run --port {{port}}"
    with serving(command, os.environ) as get, ThreadPoolExecutor(3) as visitors:
        pages = list(visitors.map(get, ["?name=a", "?name=b", "?name=c"]))
    assert pages == [{"visitor": name} for name in "abc"]


def test_under_gevent_one_call_works_and_those_that_overlap_it_are_told_why_not():
    program = """
from gevent import monkey; monkey.patch_all()
import gevent, threading
from turnbuckle import Agent, UserError

overlapped = threading.Event()

def nap() -> str:
    overlapped.wait()
    return "rested"

agent = Agent("test", tools=[nap])

def ask():
    try:
        print(agent.run_sync("Nap.").output)
    except UserError as error:
        print(error)

calls = [gevent.spawn(ask) for _ in range(3)]
gevent.joinall(calls, count=2, raise_error=True)
overlapped.set()
gevent.joinall(calls, raise_error=True)
ask()
"""
    lines = python("-c", program).splitlines()
    assert ["gevent has patched" in line for line in lines[:2]] == [True, True]
    assert lines[2:] == ['{"nap":"rested"}'] * 2


def test_a_notebook_cell_can_call_await_and_be_interrupted():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=90)

    def cell(code, on_print=None):
        printed = []

        def show(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                on_print and on_print()

        reply = client.execute_interactive(code, output_hook=show, timeout=90, stop_on_error=False)
        return reply["content"].get("ename") or "".join(printed).strip()

    try:
        cell("import asyncio, turnbuckle; agent = turnbuckle.Agent('test')")
        cell("def two() -> int: return 2")
        cell("async def wait() -> None: print('waiting', flush=True); await asyncio.Event().wait()")
        assert cell("print(agent.run_sync('Go.', tools=[two]).output)") == '{"two":2}'
        assert cell("agent.chat('Wait.', tools=[wait])", manager.interrupt_kernel) == "KeyboardInterrupt"
        assert cell("print((await agent.run('Go.', tools=[two])).output)") == '{"two":2}'
        assert cell("print(bool(agent.chat('Still there?')))") == "True"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
