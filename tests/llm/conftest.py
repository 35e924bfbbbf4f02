import pytest

from turnbuckle.testing import ScriptedAPI


@pytest.fixture
def api(monkeypatch):
    """A scripted API that every provider's variables point at. Retries do not wait."""
    monkeypatch.setattr("turnbuckle.llm.llm._FIRST_BACKOFF", 0)
    monkeypatch.setattr("turnbuckle.llm._negotiation.learned", {})  # a later test may get the same port
    with ScriptedAPI() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
