"""Reads request bodies, within limits on their size and on the memory that they hold together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggtool.server.errors import StatusError

MAX_BODY_BYTES = 1 << 30  # a window of 262,144 tokens, as base64 of images that do not compress at all
STALL_SECONDS = 60  # for a client to send more of its body, or to take more of its reply
_ORDINARY_BYTES = 4 << 20  # a window of text, which is never refused for the sake of other bodies


def _size(n_bytes: int) -> str:
    return f"{n_bytes >> 20} MiB" if n_bytes >> 20 else f"{n_bytes >> 10} KiB"


async def _chunks(http: Request, max_bytes: int) -> AsyncIterator[bytes]:
    n_bytes, stream = 0, http.stream()
    while max(n_bytes, int(http.headers.get("content-length", 0))) <= max_bytes:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                chunk = await anext(stream)
        except TimeoutError:
            raise StatusError(408, f"body: none of it came within the limit of {STALL_SECONDS} s") from None
        if not chunk:
            return
        n_bytes += len(chunk)
        yield chunk
    raise StatusError(413, f"body: it is larger than the limit of {_size(max_bytes)}")


async def read_body(http: Request, max_bytes: int = _ORDINARY_BYTES) -> list[bytes]:
    """Read the body of a route that takes no prompt."""
    return [chunk async for chunk in _chunks(http, max_bytes)]


class Intake:
    """Reads the bodies that hold prompts. Each counts until its reply ends, since its images are kept that long."""

    def __init__(self) -> None:
        self.n_bytes = 0

    @asynccontextmanager
    async def body_of(self, http: Request) -> AsyncIterator[list[bytes]]:
        """Yield a body in chunks, since to join a large one would hold up the event loop."""
        chunks, n_own = list[bytes](), 0
        try:
            async for chunk in _chunks(http, MAX_BODY_BYTES):
                chunks.append(chunk)
                n_own, self.n_bytes = n_own + len(chunk), self.n_bytes + len(chunk)
                if self.n_bytes > MAX_BODY_BYTES >= n_own > _ORDINARY_BYTES:
                    raise StatusError(
                        503, f"the requests in progress hold the limit of {_size(MAX_BODY_BYTES)} together"
                    )
            yield chunks
        finally:
            self.n_bytes -= n_own
            chunks.clear()  # an error's traceback would keep them


def with_readable_refusals(app: ASGIApp) -> ASGIApp:
    """Take the rest of a body after its refusal is sent, and before the connection may close.

    To close it with bytes unread resets it, and a client that is still sending then never sees the refusal.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        has_more, is_refused = True, False

        async def receive_noting() -> Message:
            nonlocal has_more
            has_more = (message := await receive()).get("more_body", False)
            return message

        async def send_lingering(message: Message) -> None:
            nonlocal is_refused
            is_refused |= message.get("status", 200) >= 400
            if is_refused and has_more and "status" not in message and not message.get("more_body"):
                await send({**message, "more_body": True})  # its length is known, so the client has it whole
                with suppress(TimeoutError):
                    async with asyncio.timeout(STALL_SECONDS):
                        while has_more:
                            await receive_noting()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, receive_noting, send_lingering)

    return serve
