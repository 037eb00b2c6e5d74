"""The routes."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ggtool.errors import GgtoolError
from ggtool.server import chat_page, status
from ggtool.server.anthropic import messages
from ggtool.server.errors import error_response
from ggtool.server.guard import KeyGuard
from ggtool.server.llama import completion, metrics, slots, tokens
from ggtool.server.openai import chat, completions, responses
from ggtool.server.state import ServerState

_HEALTH = {"/health": status.health, "/v1/health": status.health}
_GET = {
    "/v1/models": status.models,
    "/models": status.models,
    "/v1/models/{name:path}": status.model,
    "/props": status.props,
    "/slots": slots.slots,
    "/metrics": metrics.metrics,
}
_POST = {
    "/v1/chat/completions": chat.chat_completions,
    "/chat/completions": chat.chat_completions,
    "/v1/completions": completions.completions,
    "/v1/responses": responses.responses,
    "/responses": responses.responses,
    "/v1/messages": messages.messages,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/completion": completion.completion,
    "/completions": completion.completion,
    "/apply-template": chat.apply_template,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/slots/{slot}": slots.act_on_slot,
}


def create_app(state: ServerState, keys: Sequence[str]) -> ASGIApp:
    """Every route but the page's answers 503 until `state.model` is set."""
    needs_no_key = _HEALTH | (dict.fromkeys(chat_page.FILES, chat_page.page_file) if state.settings.webui else {})
    app = Starlette(
        routes=[
            *(Route(path, endpoint, methods=["GET"]) for path, endpoint in (needs_no_key | _GET).items()),
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in _POST.items()),
        ],
        exception_handlers={
            HTTPException: error_response,
            GgtoolError: error_response,
            Exception: error_response,
            ClientDisconnect: lambda request, error: Response(status_code=400),  # nobody reads it
        },
    )
    app.state.server = state
    return CORSMiddleware(
        KeyGuard(app, keys, needs_no_key.keys()),
        allow_origins=["*"] if state.settings.cors_origins is None else state.settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
