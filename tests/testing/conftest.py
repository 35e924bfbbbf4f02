import pytest

from turnbuckle.testing import ScriptedAPI


@pytest.fixture(autouse=True)
def _as_users_get_it(monkeypatch):
    """These tests are of the scripted API itself, and write their requests by hand."""
    monkeypatch.setattr(ScriptedAPI, "strict", False)
