"""The routes for chat front ends. The AI SDK's client puts a thread's id in the path, so these do too."""

from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response

from turnbuckle.server._chat.ag_ui import AgUiRequest
from turnbuckle.server._chat.ai_sdk import AiSdkRequest
from turnbuckle.server._chat.respond import ChatProtocol, respond
from turnbuckle.server._depends import Reads, Runs, Served, new_router, takes

router = new_router()

Version = Annotated[
    Literal["6", "7"], Query(description="With 7, a response that failed half way is taken back.")
]

_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"description": "Events.", "content": {"text/event-stream": {}}}
}


@router.post("/v1/chat/ag-ui/{agent}", responses=_EVENTS, openapi_extra=takes(AgUiRequest))
async def chat_in_ag_ui(caller: Runs, agent: str, request: Request, service: Served) -> Response:
    """Take a `RunAgentInput`. With no new message or answer, it reconnects to the thread."""
    return await respond(service, caller, request, "ag-ui", agent)


@router.post("/v1/chat/ai-sdk/{agent}", responses=_EVENTS, openapi_extra=takes(AiSdkRequest))
async def chat_in_ai_sdk(
    caller: Runs, agent: str, request: Request, service: Served, version: Version = "6"
) -> Response:
    """Take what the AI SDK's `DefaultChatTransport` posts."""
    return await respond(service, caller, request, "ai-sdk", agent)


@router.get(
    "/v1/chat/ai-sdk/{agent}/{thread_id}/stream",
    responses={**_EVENTS, 204: {"description": "The thread is empty."}},
)
async def reconnect_to_chat(
    caller: Reads, agent: str, thread_id: str, request: Request, service: Served, version: Version = "6"
) -> Response:
    """The thread's latest turn from its start. It stays open while staff decide on a call."""
    return await respond(service, caller, request, "ai-sdk", agent)


@router.get(
    "/v1/chat/ai-sdk/{agent}/{thread_id}",
    responses={
        200: {"description": "Messages.", "content": {"application/json": {"schema": {"type": "array"}}}}
    },
)
async def get_chat(caller: Reads, agent: str, thread_id: str, request: Request, service: Served) -> Response:
    """The thread as the AI SDK's `UIMessage`s."""
    return await respond(service, caller, request, "ai-sdk", agent)


@router.delete("/v1/chat/{protocol}/{agent}/{thread_id}/stream", status_code=204)
async def cancel_chat_turn(
    caller: Runs, protocol: ChatProtocol, agent: str, thread_id: str, request: Request, service: Served
) -> Response:
    """End the thread's turn, whether it runs or waits. Closing its stream does not."""
    return await respond(service, caller, request, protocol, agent)
