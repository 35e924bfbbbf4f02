from textwrap import dedent

import pytest

from turnbuckle import Agent
from turnbuckle.exceptions import SpecError

TOOLS = '''
from turnbuckle import tool
from turnbuckle.capabilities import Hooks

calls = []
hooks = Hooks()
LIMIT = 3


def look_up(order_id: str) -> str:
    """Find an order."""
    calls.append(order_id)
    return "shipped"


@tool(effects=["payments.refund"], target="order_id")
def refund(order_id: str) -> str:
    return "refunded"
'''


@pytest.fixture
def write(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)

    def write(text, name="agent.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text, name="agent.yaml", **keywords: Agent.from_file(write(text, name), **keywords)


@pytest.fixture
def refusal(load, tmp_path):
    """The error's message, with the folder left out."""

    def refusal(*arguments, **keywords):
        with pytest.raises(SpecError) as caught:
            load(*arguments, **keywords)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
