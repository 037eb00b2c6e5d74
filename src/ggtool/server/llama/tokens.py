"""`/tokenize` and `/detokenize`."""

from starlette.requests import Request
from starlette.responses import Response

from ggtool.engine.request import check_tokens
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import Body, Many
from ggtool.server.chat_bodies import check_tokenized
from ggtool.server.generation import answer
from ggtool.server.wire import Late, encode, encoded


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class _TokenizeBody(Body):
    content: str
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None

    def tokenize(self, model: TextModel) -> Late:
        check_tokenized("content", self.content)
        ids = model.tokenizer.encode(self.content, bool(self.add_special), self.parse_special is not False)
        if not self.with_pieces:
            return encoded({"tokens": ids})
        entries = {
            token: encode({"id": token, "piece": _text_or_bytes(model.tokenizer.piece(token))}) for token in set(ids)
        }
        return encoded(b'{"tokens":[%s]}' % b",".join(map(entries.__getitem__, ids)))


class _DetokenizeBody(Body):
    tokens: Many[int]

    def detokenize(self, model: TextModel) -> Late:
        check_tokens("tokens", self.tokens, model.n_vocab)
        return encoded({"content": model.tokenizer.decode(self.tokens)})


async def tokenize(http: Request) -> Response:
    return await answer(http, _TokenizeBody, _TokenizeBody.tokenize)


async def detokenize(http: Request) -> Response:
    return await answer(http, _DetokenizeBody, _DetokenizeBody.detokenize)
