"""Serves agents over HTTP, with a console for the people who approve their calls.

A request passes `_access` and reaches one of `_routes`. `_commands` changes sessions, and `_service` keeps
track of the running turns. The store holds all lasting state, so several servers can share one.
"""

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
