"""What the MCP conformance kit starts. It hands the scenario to conformance.py, and exits as that says."""

import json
import os
import socket
import sys

port, url = sys.argv[1:]
given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
with socket.create_connection(("127.0.0.1", int(port))) as connection:
    connection.sendall(json.dumps([os.environ["MCP_CONFORMANCE_SCENARIO"], url, given]).encode() + b"\n")
    sys.exit(json.load(connection.makefile()) or None)
