"""The table of routes, and the app that serves them behind its guards."""

import asyncio
from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggtool.errors import GgtoolError
from ggtool.server.apis.anthropic.messages import MessagesReply
from ggtool.server.apis.anthropic.request import MessagesBody
from ggtool.server.apis.dialects import dialect_of
from ggtool.server.apis.llama.completion import CompletionBody, CompletionReply
from ggtool.server.apis.llama.infill import InfillBody, InfillReply
from ggtool.server.apis.llama.tokens import DetokenizeBody, TokenizeBody
from ggtool.server.apis.ollama.request import GenerateBody, OllamaChatBody
from ggtool.server.apis.openai.chat import ChatCompletionBody, ChatCompletionReply
from ggtool.server.apis.openai.completions import TextCompletionBody, TextCompletionReply
from ggtool.server.apis.openai.responses import ResponsesReply
from ggtool.server.apis.openai.responses_request import ResponsesBody
from ggtool.server.errors import StatusError, StoppingError
from ggtool.server.http import ollama, page, status
from ggtool.server.http.exchange import Exchange, Handler
from ggtool.server.http.generation import act_on_slot, answer, generate
from ggtool.server.http.guard import KeyGuard, SiteGuard
from ggtool.server.http.intake import with_readable_refusals
from ggtool.server.http.model_events import model_events
from ggtool.server.http.responses import error_response
from ggtool.server.http.router import Router

_HEALTH = {"/health": status.health, "/v1/health": status.health}
_GETS = {
    "/v1/models": status.models,
    "/models": status.models,
    "/models/sse": model_events,
    "/v1/models/{name:path}": status.one_model,
    "/props": status.props,
    "/slots": status.slots,
    "/metrics": status.metrics,
    "/ps": status.running,
    "/api/version": ollama.version,
    "/api/tags": ollama.tags,
    "/api/ps": ollama.running,
}
_POOL_POSTS = {"/models/load": status.load, "/models/unload": status.unload, "/api/show": ollama.show}
# The POSTs to a model, each under one or more paths. Those that generate can stream.
_GENERATING: dict[str, Handler] = {
    "/v1/chat/completions /chat/completions": partial(generate, ChatCompletionBody, ChatCompletionReply),
    "/v1/completions": partial(generate, TextCompletionBody, TextCompletionReply),
    "/v1/responses /responses": partial(generate, ResponsesBody, ResponsesReply),
    "/v1/messages": partial(generate, MessagesBody, MessagesReply),
    "/completion /completions": partial(generate, CompletionBody, CompletionReply),
    "/infill": partial(generate, InfillBody, InfillReply),
    "/api/chat": partial(ollama.generate, OllamaChatBody),
    "/api/generate": partial(ollama.generate, GenerateBody),
}
_OTHER_POSTS: dict[str, Handler] = {
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": partial(
        answer, ChatCompletionBody, ChatCompletionBody.count_tokens
    ),
    "/v1/responses/input_tokens /responses/input_tokens": partial(answer, ResponsesBody, ResponsesBody.count_tokens),
    "/v1/messages/count_tokens": partial(answer, MessagesBody, MessagesBody.count_tokens),
    "/apply-template": partial(answer, ChatCompletionBody, ChatCompletionBody.apply_template),
    "/tokenize": partial(answer, TokenizeBody, TokenizeBody.tokenize),
    "/detokenize": partial(answer, DetokenizeBody, DetokenizeBody.detokenize),
    "/slots/{slot}": act_on_slot,
}
# Routes of those APIs that ask for what ggtool does not do.
_NO_STORE = "this server does not {} models. It serves the files that `ggtool serve` was given{}"
_REFUSED = {
    "/v1/embeddings /embeddings /embedding /api/embed /api/embeddings": (
        "this server gives no embeddings. They need an embedding model, which ggtool does not run"
    ),
    "/v1/rerank /v1/reranking /rerank /reranking": (
        "this server does no reranking. That needs a reranking model, which ggtool does not run"
    ),
    "/api/pull": _NO_STORE.format("pull", "; `ggtool pull` downloads one"),
    "/api/create /api/blobs/{digest}": _NO_STORE.format("create", "; a recipe holds a model's settings"),
    **{f"/api/{verb}": _NO_STORE.format(verb, "") for verb in ("push", "copy", "delete")},
}


async def _refuse(reason: str, http: Request) -> Response:
    raise StatusError(501, reason)


async def _exchange(router: Router, handler: Handler, can_stream: bool, http: Request) -> Response:
    return Exchange(router, http, handler, can_stream)


def create_app(router: Router, keys: Sequence[str]) -> ASGIApp:
    settings = router.settings
    needs_no_key = {path: partial(route, router) for path, route in _HEALTH.items()} | page.open_routes(settings)
    gets = needs_no_key | {path: partial(route, router) for path, route in _GETS.items()}
    posts = page.posted_routes(settings)
    posts |= {path: partial(route, router) for path, route in _POOL_POSTS.items()}
    for paths, handler in (_GENERATING | _OTHER_POSTS).items():
        posts |= dict.fromkeys(paths.split(), partial(_exchange, router, handler, paths in _GENERATING))
    prefix = settings.api_prefix or ""
    app = Starlette(
        routes=[
            *(Route(prefix + path, endpoint, methods=["GET"]) for path, endpoint in gets.items()),
            *(Route(prefix + path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            *(
                Route(prefix + path, partial(_refuse, reason), methods=["HEAD", "POST", "DELETE"])
                for paths, reason in _REFUSED.items()
                for path in paths.split()
            ),
        ],
        exception_handlers={
            HTTPException: error_response,
            GgtoolError: error_response,
            Exception: error_response,
            ClientDisconnect: lambda request, error: Response(status_code=400),  # nobody reads it
        },
    )
    shared = CORSMiddleware(
        KeyGuard(app, keys, [prefix + path for path in needs_no_key]),
        allow_origins=["*"],  # the site guard has refused the others
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    guarded = with_readable_refusals(SiteGuard(shared, settings, has_keys=bool(keys)))

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        """Answer 503 to a request that the server's stop cancels, such as one whose client is still sending."""
        has_started, scope["dialect"] = False, dialect_of(scope["path"].removeprefix(prefix))

        async def note(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await guarded(scope, receive, note)
        except asyncio.CancelledError:
            if not has_started:
                await error_response(Request(scope), StoppingError())(scope, receive, send)

    return serve
