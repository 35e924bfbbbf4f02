"""Agents over HTTP, with a console for the people who approve their calls."""

from importlib.util import find_spec

from turnbuckle.exceptions import MissingExtraError

if not (find_spec("fastapi") and find_spec("uvicorn") and find_spec("jwt")):
    raise MissingExtraError("The server", "server")

from turnbuckle.server._app import AgentServer
from turnbuckle.server._callers import Caller, Token
from turnbuckle.server._chat.respond import chat_response
from turnbuckle.server._oidc import OIDC
from turnbuckle.server._service import Limits, TurnRequest

__all__ = ["OIDC", "AgentServer", "Caller", "Limits", "Token", "TurnRequest", "chat_response"]
