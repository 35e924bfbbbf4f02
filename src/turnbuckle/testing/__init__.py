"""Test agents, and clients of model APIs, with no key and no network."""

from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Call, Drop, Error, Hold, Raw, Reply, Usage
from turnbuckle.testing._scripted_api import ScriptedAPI

__all__ = ["Call", "Drop", "Error", "Hold", "Raw", "Reply", "Request", "ScriptedAPI", "Usage"]
