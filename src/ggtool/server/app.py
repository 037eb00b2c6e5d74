"""The routes."""

import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route

from ggtool.errors import GgtoolError
from ggtool.server import llama_completion, openai_chat, status, tokens
from ggtool.server.errors import error_response

_GET = {
    "/health": status.health,
    "/v1/health": status.health,
    "/v1/models": status.models,
    "/models": status.models,
    "/props": status.props,
}
_POST = {
    "/v1/chat/completions": openai_chat.chat_completions,
    "/chat/completions": openai_chat.chat_completions,
    "/completion": llama_completion.completion,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def create_app() -> Starlette:
    """Every route answers 503 until `app.state.model` is set."""
    app = Starlette(
        routes=[
            *(Route(path, endpoint, methods=["GET"]) for path, endpoint in _GET.items()),
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in _POST.items()),
        ],
        exception_handlers={
            HTTPException: error_response,
            GgtoolError: error_response,
            Exception: error_response,
            ClientDisconnect: lambda request, error: Response(status_code=400),  # nobody reads it
        },
    )
    app.state.model = None
    app.state.started = int(time.time())
    return app
