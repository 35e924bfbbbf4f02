"""Our side of the MCP conformance kit's scenarios: an agent that calls every tool of the kit's server.

It does what a user would: it gives the settings that the scenario hands out, and logs in when told to.
The kit starts a program for each scenario. That is conformance_relay.py, which passes the scenario to
`playing`, so that Turnbuckle and the SDK are imported only once.
"""

import json
import re
import socketserver
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlencode, urljoin
from urllib.request import urlopen

from mcp.client.oauth import jwt_bearer

from turnbuckle import Agent
from turnbuckle.capabilities import MCP, MCPOAuth
from turnbuckle.exceptions import MCPConnectionError

MAX_LOGINS = 2


def issuer(url):
    """A service's owner knows this. The kit gives it only in the server's metadata."""
    with urlopen(urljoin(url, "/.well-known/oauth-protected-resource/mcp")) as reply:
        return json.load(reply)["authorization_servers"][0]


async def assertion(given, context):
    """A workload's own token, or one that a company's identity provider gives for its user's."""
    if "valid_jwt" in given:
        return given["valid_jwt"]
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": given["idp_id_token"],
        "client_id": given["idp_client_id"],
        "audience": context.issuer,
        "resource": context.resource,
    }
    with urlopen(given["idp_token_endpoint"], urlencode(form).encode()) as reply:
        return json.load(reply)["access_token"]


def settings(scenario, url, given):
    names = ("client_id", "client_secret", "issuer", "signing_algorithm")
    client = {name: given[name] for name in names if name in given}
    if "client-credentials" in scenario:
        key = given.get("private_key_pem")
        return MCPOAuth(grant="client_credentials", issuer=issuer(url), private_key=key, **client)
    if "valid_jwt" in given or "idp_id_token" in given:
        return MCPOAuth(grant=jwt_bearer(partial(assertion, given)), issuer=issuer(url), **client)
    if "cimd" in scenario:
        document = "https://conformance-test.local/client-metadata.json"
        return MCPOAuth(client_metadata_url=document, redirect_uri="http://127.0.0.1:0/callback")
    return MCPOAuth(**client)


def browse(url):
    urlopen(url).close()


def trouble(mcp):
    """What went wrong in a turn, or nothing."""
    try:
        run = Agent("test", capabilities=[mcp]).run_sync("Go.")
    except MCPConnectionError as error:
        return str(error)
    parts = (part for message in run.all_messages() for part in message.parts)
    return " ".join(str(p.content) for p in parts if p.part_kind == "tool-return" and p.outcome != "success")


def play(scenario, url, given):
    """What was still wrong at the end, or nothing."""
    with tempfile.TemporaryDirectory() as logins:
        mcp = MCP(url, oauth=settings(scenario, url, given), login_store=logins, elicit=lambda *form: {})
        said = trouble(mcp)
        for _ in range(MAX_LOGINS):
            if "turnbuckle mcp login" in said:
                try:
                    mcp.login_sync(scopes=re.findall(r"--scope (\S+)", said), open_url=browse)
                except MCPConnectionError as error:
                    return str(error)
                said = trouble(mcp)
        return said


@contextmanager
def playing():
    """Gives the port for the relay, and what was wrong at the end of each scenario that has been played."""
    endings = {}

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            scenario, url, given = json.loads(self.rfile.readline())
            endings[scenario] = play(scenario, url, given)
            self.wfile.write(json.dumps(endings[scenario]).encode())

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size = 100

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server.server_address[1], endings
        finally:
            server.shutdown()
