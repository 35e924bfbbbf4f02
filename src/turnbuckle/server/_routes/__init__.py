"""The HTTP API. Each module has one router, made by `new_router` and listed here.

A session's id is always in the query or the body, never in the path: ids may hold slashes and dots, which
proxies and browsers rewrite in a path however they are escaped.
"""

from turnbuckle.server._routes import (
    about,
    audit,
    calls,
    chat,
    console,
    events,
    gate,
    lists,
    policy,
    sign_in,
    slack,
    turns,
)

ROUTERS = (
    about.router,
    sign_in.router,
    turns.router,
    events.router,
    lists.router,
    calls.router,
    chat.router,
    policy.router,
    audit.router,
    console.router,
    slack.router,
    gate.router,
)
