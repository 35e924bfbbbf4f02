"""The `serve` command."""

from __future__ import annotations

import logging
import os
import secrets
from ipaddress import ip_address
from typing import Annotated

from cyclopts import Parameter

from turnbuckle._sync import run_sync
from turnbuckle.cli._options import StoreOption, Where, read_text
from turnbuckle.cli._serving import (
    connect,
    destinations_named,
    function_named,
    load_named,
    log_to_terminal,
    named,
)
from turnbuckle.cli._terminal import say
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Policy
from turnbuckle.server import OIDC, AgentServer, Limits, Token
from turnbuckle.server._callers import read_tokens
from turnbuckle.server._listening import Listener, allow_open_files, bind

TOKENS_VARIABLE = "TURNBUCKLE_TOKENS"

_WILDCARDS = ("0.0.0.0", "::", "[::]")


def serve(
    *agents: Annotated[str, Parameter(help="Specs, `file.py:name` or `package.module:name`.")],
    host: str = "127.0.0.1",
    port: int = 8750,
    store: StoreOption = None,
    policy: str | None = None,
    tokens: str | None = None,
    allow_host: list[str] | None = None,
    allow_origin: list[str] | None = None,
    deps: str | None = None,
    temporal: str | None = None,
    namespace: str = "default",
    task_queue: str = "turnbuckle",
    tls: bool = False,
    max_turns: int = Limits.turns,
    max_streams: int = Limits.streams,
    max_body: int = Limits.body_bytes,
    grace: float = Limits.grace_seconds,
    oidc: str | None = None,
    authenticate: str | None = None,
    notify: str | None = None,
) -> None:
    """Serve agents over HTTP, with a console in which to approve their calls.

    Args:
        host: The address to listen on, 127.0.0.1 by default.
        port: 8750 by default. 0 takes any free one.
        policy: A policy file for hooks, gateways and other programs that use this server as their gate.
        tokens: A file with NAME:SCOPES:SECRET on each line. By default `TURNBUCKLE_TOKENS`, else one is made.
        allow_host: A name, beyond loopback, that the server is reached by. May be repeated.
        allow_origin: An origin whose pages may call the chat routes. May be repeated.
        deps: `file.py:name` of a function that makes a turn's deps from its `TurnRequest`.
        temporal: `host:port` of a Temporal server, to run turns on its workers. Reads `TEMPORAL_API_KEY`.
        namespace: Temporal's namespace.
        task_queue: The workers' task queue.
        tls: Reach Temporal by TLS.
        max_turns: Turns that may run at once.
        max_streams: Event streams that may be open at once.
        max_body: The longest request body, in bytes.
        grace: Seconds that running turns get to finish at shutdown.
        oidc: `file.py:name` of the `OIDC` provider that people sign in with.
        authenticate: `file.py:name` of a function that gives the `Principal` or `Caller` of a request.
        notify: `file.py:name` of a list of the `Webhook` and `Slack` destinations to send events to.
    """
    if not (agents or policy):
        raise UserError("Name an agent to serve, as in: turnbuckle serve agent.yaml. Or give --policy FILE.")
    given = _given_tokens(tokens)
    made = (
        None
        if given or oidc or authenticate
        else Token("owner", secrets.token_urlsafe(24), ["run", "approve"])
    )
    loaded = load_named(agents)
    own = {agent.store: agent for agent in loaded if agent._store is not None}
    if store is None and len(own) > 1:
        raise UserError("Served agents share one store, and these name several. Choose one with --store.")
    client = temporal and run_sync(connect(temporal, namespace=namespace, task_queue=task_queue, tls=tls))
    app = AgentServer(
        loaded,
        policy=Policy.from_file(policy) if policy else None,
        tokens=[made] if made else given,
        store=Where.choose(store, next(iter(own.values()), None)).store,
        oidc=named("--oidc", oidc, OIDC, "an OIDC object") if oidc else None,
        authenticate=function_named("--authenticate", authenticate),
        notify=destinations_named(notify),
        deps=function_named("--deps", deps),
        hosts=[*(allow_host or ()), *([] if host in _WILDCARDS else [host])],
        origins=allow_origin or (),
        limits=Limits(body_bytes=max_body, turns=max_turns, streams=max_streams, grace_seconds=grace),
        temporal=client,
    )
    allow_open_files()
    log_to_terminal(
        {"turnbuckle.server": logging.INFO, "turnbuckle.notify": logging.INFO, "uvicorn": logging.WARNING}
    )
    with bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        shown = "localhost" if host in _WILDCARDS else f"[{address}]" if ":" in address else address
        if made:
            say(f"Token, shown only this once: {made.secret}")
        if not ip_address(address).is_loopback:
            say("warning: this is plain HTTP, so put a proxy with TLS in front of it.", "yellow")
        say(f"Serving {', '.join(str(agent.name) for agent in loaded) or 'a gate'} at http://{shown}:{port}/")
        Listener(app).run([listener])


def _given_tokens(file: str | None) -> list[Token]:
    # Remove it from the environment, so that programs that a tool starts cannot approve its calls.
    text = os.environ.pop(TOKENS_VARIABLE, None)
    if file is None and text is None:
        return []
    if tokens := read_tokens(read_text(file) if file else text or ""):
        return tokens
    raise UserError(f"{file or TOKENS_VARIABLE} holds no token. Write each as NAME:SCOPES:SECRET.")
