"""`/tokenize` and `/detokenize`."""

from ggtool.engine.request import check_tokens
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, Many
from ggtool.server.apis.chat_bodies import check_tokenized
from ggtool.server.apis.wire import Late, encode, encoded


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class TokenizeBody(Body):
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


class DetokenizeBody(Body):
    tokens: Many[int]

    def detokenize(self, model: TextModel) -> Late:
        check_tokens("tokens", self.tokens, model.n_vocab)
        return encoded({"content": model.tokenizer.decode(self.tokens)})
