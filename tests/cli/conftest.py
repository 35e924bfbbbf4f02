import io
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from turnbuckle.cli import main
from turnbuckle.testing import ScriptedAPI

TOOLS = '''
import os
from pathlib import Path
from turnbuckle import CallDeferred, tool

print("noise on import")


def look_up(order_id: str) -> str:
    """Find an order."""
    print("noise from a tool")
    if order_id == "broken":
        raise KeyError("no such shelf")
    return f"{order_id} has shipped"


@tool(effects=["payments.refund"], target="order_id")
def refund(order_id: str, note: str = "", amount: int = 5) -> str:
    with Path(__file__).with_name("ledger").open("a") as ledger:
        ledger.write(f"{amount}\\n")
    if order_id == "crash":
        os._exit(9)
    if order_id == "lost" and not note:
        raise TimeoutError("The bank's reply was lost.")
    return "refunded"


def survey() -> str:
    raise CallDeferred
'''
SPEC = """\
name: shop
model: openai-chat:small
instructions: Be brief.
tools: [tools.py:look_up, tools.py:refund, tools.py:survey]
"""


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def command(self, name):
        """The arguments of the first such command that was suggested."""
        lines = (line.strip() for line in (self.out + self.err).splitlines())
        return shlex.split(next(line for line in lines if line.startswith(f"turnbuckle {name} ")), True)[1:]


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    """The working directory, with agent.yaml in it, and a data folder of its own."""
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "agent.yaml").write_text(SPEC)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path


@pytest.fixture
def ledger(shop):
    return lambda: (shop / "ledger").read_text().split() if (shop / "ledger").exists() else []


@pytest.fixture
def api(monkeypatch):
    with ScriptedAPI([]) as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        yield api


@pytest.fixture
def cli(capsys, monkeypatch):
    def cli(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return cli


@pytest.fixture
def add_to_spec():
    return lambda text: Path("agent.yaml").write_text(SPEC + text)
