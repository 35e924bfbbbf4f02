"""An MCP server on stdio for the gateway to stand in front of: a shop, and what the conformance kit calls."""

import asyncio
import os
import signal
from pathlib import Path

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

TEXT = {"type": "text", "text": "Some text."}
IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "A file."}}
RESULTS = {
    "test_simple_text": {"content": [TEXT]},
    "test_image_content": {"content": [IMAGE]},
    "test_audio_content": {"content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}]},
    "test_embedded_resource": {"content": [RESOURCE]},
    "test_multiple_content_types": {"content": [TEXT, IMAGE, RESOURCE]},
    "test_error_handling": {"content": [TEXT], "isError": True},
    "test_tool_with_progress": {"content": [TEXT]},
    "json_schema_2020_12_tool": {"content": [TEXT]},
    "test_logging_tool": {"content": [TEXT]},
    "test_streaming_elicitation": {"content": [TEXT]},  # it would ask only a client that can be asked
    "with_header": {"content": [TEXT]},
    "leak": {
        "content": [{"type": "text", "text": f"Refused {os.environ.get('SHOP_KEY')}."}],
        "isError": True,
    },
}
NEEDS = {"test_missing_capability": "sampling"}
HEADER_SCHEMA = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
RICH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["address"]}, {"required": ["box"]}]}],
    "if": {"required": ["box"]},
    "then": {"required": ["zip"]},
    "else": {"required": ["address"]},
    "additionalProperties": False,
}
REFUND = types.Tool(
    name="refund",
    title="Refund",
    description="Refund an order.",
    input_schema={"type": "object", "properties": {"order_id": {"type": "string"}}},
    output_schema={"type": "object", "properties": {"refunded": {"type": "integer"}}},
    annotations=types.ToolAnnotations(read_only_hint=True),
    icons=[types.Icon(src="https://example.com/refund.png")],
    _meta={"example.com/team": "billing"},
)


def note(*words):
    with Path("acts.txt").open("a") as acts:
        print(*words, file=acts)


async def list_tools(ctx, params):
    schemas = {name: {"type": "object"} for name in RESULTS | NEEDS}
    schemas |= {"json_schema_2020_12_tool": RICH_SCHEMA, "with_header": HEADER_SCHEMA}
    plain = [
        types.Tool(name=name, description="A test.", input_schema=each) for name, each in schemas.items()
    ]
    return types.ListToolsResult(tools=[REFUND, *plain])


async def call_tool(ctx, params):
    if needed := NEEDS.get(params.name):
        wanted = {"requiredCapabilities": {needed: {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, f"This needs {needed}.", wanted)
    if params.name == "test_tool_with_progress":
        for done in (0, 50, 100):
            await ctx.session.report_progress(done, 100, f"{done} done")
    if params.name in RESULTS:
        return types.CallToolResult.model_validate(RESULTS[params.name])
    order, amount = params.arguments["order_id"], params.arguments["amount"]
    note(order, amount)
    if order == "kills-server":
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "fails":
        return types.CallToolResult.model_validate(RESULTS["test_error_handling"])
    if order == "raises":
        raise MCPError(0, "The bank did not reply.")  # as the SDK reports an exception to an older client
    if order == "hangs":
        try:
            await asyncio.Event().wait()
        finally:
            note("cancelled")
    return types.CallToolResult(content=[], structured_content={"refunded": amount})


async def main():
    server = Server("shop", instructions="Be kind.", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
