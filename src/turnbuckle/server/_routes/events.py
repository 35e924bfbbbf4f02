"""The route that streams a session."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Annotated

from fastapi import Header, Query, Response
from starlette.types import Receive, Scope, Send

from turnbuckle.exceptions import StoreError
from turnbuckle.server import _replies as replies
from turnbuckle.server._depends import Reads, Served, SessionId, new_router
from turnbuckle.server._events import EVENT_ID
from turnbuckle.server._service import Service

router = new_router()


@router.get("/v1/events", responses={200: {"description": "Events.", "content": {"text/event-stream": {}}}})
async def stream_events(
    caller: Reads,
    service: Served,
    session_id: SessionId,
    follow: Annotated[bool, Query(description="Stay open when no turn is under way.")] = False,
    last_event_id: Annotated[str | None, Header(pattern=EVENT_ID)] = None,
) -> Response:
    """The session from its start, or from `Last-Event-ID`, as server-sent events."""
    await service.show(caller, session_id)
    return EventStream(service, service.channels.stream(caller, session_id, last_event_id, follow=follow))


class EventStream(Response):
    """A streaming response that, unlike Starlette's, frees its slot as soon as the client disconnects."""

    def __init__(
        self, service: Service, frames: AsyncGenerator[bytes], headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self._more = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        self._service, self._frames = service, frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

        async def pour() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": headers + self._more})
            try:
                async with aclosing(self._frames) as frames:
                    async for data in frames:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            except StoreError as error:  # the client reconnects, and then gets the error
                replies.log.warning("A stream ended early: %s", error)
            await send({"type": "http.response.body"})

        async def gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.streaming():
            tasks = [asyncio.create_task(pour()), asyncio.create_task(gone())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            done.pop().result()
