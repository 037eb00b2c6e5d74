"""OpenAI's `/v1/completions`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ggtool.engine.request import Done, Progress, Token
from ggtool.errors import RequestError
from ggtool.prompting.transcript import was_cut
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import TopCount, refuse_unsupported
from ggtool.server.apis.llama.completion import PromptBody
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, Late, encode, logprob_entry, openai_header, prompt_progress, top_of
from ggtool.text import image_marks
from ggtool.text.tokenizer import Tokenizer


class TextCompletionBody(PromptBody):
    logprobs: TopCount | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None


def _text(tokenizer: Tokenizer, token: Token) -> bytes:
    return encode(tokenizer.text_of(token.id))


def _top(tokenizer: Tokenizer, token: Token) -> bytes:
    return encode({tokenizer.text_of(token_id): logprob for token_id, logprob in top_of(token)[::-1]})


class TextCompletionReply(Reply):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, body: TextCompletionBody, model: TextModel) -> None:
        refuse_unsupported(suffix=body.suffix, best_of=body.best_of not in (None, body.n or 1))
        if body.echo and body.logprobs is not None:
            raise RequestError("echo", "this server gives no log-probabilities for a prompt")
        requests = body.prepare(model, body.request(model, body.logprobs or 0))
        super().__init__(model, body, requests)
        texts = [image_marks.decode(model.tokenizer, each.request.prompt) if body.echo else "" for each in requests]
        self._echoes = self.for_each_choice(texts)
        self._wants_logprobs = body.logprobs is not None
        self._n_characters = 0  # of this choice so far
        self._header = openai_header("cmpl-", model.alias) | {"object": "text_completion"}

    def _logprobs(self, tokens: Sequence[Token], offset: int) -> Json:
        """Return llama-server's `content`, beside OpenAI's four lists."""
        return {
            "content": list(map(logprob_entry, tokens)),
            "tokens": [Late(_text, token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [Late(_top, token) for token in tokens],
            "text_offset": list(accumulate((len(token.text) for token in tokens[:-1]), initial=offset)),
        }

    def _choice(self, index: int, echo: str, tokens: Sequence[Token], done: Done | None, offset: int = 0) -> Json:
        return {
            "index": index,
            "text": echo + "".join(token.text for token in tokens),
            "logprobs": self._logprobs(tokens, offset) if self._wants_logprobs and tokens else None,
            "finish_reason": done and ("length" if was_cut(done) else "stop"),
        }

    def _totals(self) -> Json:
        return {"usage": self.openai_usage(), "timings": self.timings.report()}

    def whole(self) -> Json:
        choices = map(self._choice, range(len(self.requests)), self._echoes, self.tokens, self.dones)
        return self._header | {"choices": list(choices)} | self._totals()

    def _chunk(self, tokens: Sequence[Token] = (), done: Done | None = None, echo: str = "") -> Json:
        return self._header | {"choices": [self._choice(self.index, echo, tokens, done, self._n_characters)]}

    def start(self) -> list[Json]:
        self._n_characters = 0
        return [self._chunk(echo=echo)] if (echo := self._echoes[self.index]) else []

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._chunk() | prompt_progress(event)
        elif isinstance(event, Token):
            yield self._chunk([event])
            self._n_characters += len(event.text)
        elif not self.is_complete:
            yield self._chunk(done=event)
        elif self.wants_usage:
            yield self._chunk(done=event)
            yield self._header | {"choices": []} | self._totals()
        else:
            yield self._chunk(done=event) | self._totals()
