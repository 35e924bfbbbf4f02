"""Agents over HTTP, with a console for the people who approve their calls."""

from importlib.util import find_spec

from turnbuckle.exceptions import MissingExtraError

if not (find_spec("fastapi") and find_spec("uvicorn")):
    raise MissingExtraError("The server", "server")

from turnbuckle.server._access import Token
from turnbuckle.server._app import AgentServer
from turnbuckle.server._service import Limits, TurnRequest

__all__ = ["AgentServer", "Limits", "Token", "TurnRequest"]
