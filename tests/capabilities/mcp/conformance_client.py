"""What the MCP conformance suite runs: an agent that calls every tool of the server at the given address."""

import sys

from turnbuckle import Agent
from turnbuckle.capabilities import MCP

run = Agent("test", capabilities=[MCP(sys.argv[-1], elicit=lambda message, schema: {})]).run_sync("Go.")
sys.exit(any(receipt.status != "passed" for receipt in run.receipts))
