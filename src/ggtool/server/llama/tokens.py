"""`/tokenize` and `/detokenize`."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from ggtool.server.bodies import Body, Many, read_body
from ggtool.server.state import loaded_model
from ggtool.server.wire import JsonResponse


class _TokenizeBody(Body):
    content: str
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class _DetokenizeBody(Body):
    tokens: Many[int]


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def tokenize(http: Request) -> Response:
    tokenizer, body = loaded_model(http).engine.tokenizer, await read_body(http, _TokenizeBody)
    ids = await run_in_threadpool(
        tokenizer.encode, body.content, bool(body.add_special), body.parse_special is not False
    )
    if not body.with_pieces:
        return JsonResponse({"tokens": ids})
    return JsonResponse({"tokens": [{"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in ids]})


async def detokenize(http: Request) -> Response:
    engine, body = loaded_model(http).engine, await read_body(http, _DetokenizeBody)
    engine.check_tokens("tokens", body.tokens)
    return JsonResponse({"content": await run_in_threadpool(engine.tokenizer.decode, body.tokens)})
