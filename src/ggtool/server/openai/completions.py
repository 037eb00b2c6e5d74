"""OpenAI's `/v1/completions`."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ggtool.engine.request import Done, Progress, Request, Token
from ggtool.errors import RequestError
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.server.bodies import Many, TopCount, read_body, refuse_unsupported
from ggtool.server.generation import Reply, Update, respond
from ggtool.server.llama.completion import PromptBody
from ggtool.server.state import loaded_model
from ggtool.server.wire import BUILD, Json, logprob_entry, new_id, openai_usage, prompt_progress, was_cut


class _CompletionsBody(PromptBody):
    prompt: str | Many[int | str | Many[int]]
    logprobs: TopCount | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: Literal[1] | None = None

    def turn(self, model: LoadedModel) -> Request:
        refuse_unsupported(suffix=self.suffix)
        if self.echo and self.logprobs is not None:
            raise RequestError("echo", "this server gives no log-probabilities for a prompt")
        parts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if len(parts) > 1 and not all(isinstance(part, int) for part in parts):
            raise RequestError("prompt", "this server takes one prompt in each request")
        flat = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        return self.completing(model, flat, self.logprobs or 0)


class _Reply(Reply):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, model: LoadedModel, body: _CompletionsBody, request: Request) -> None:
        self._tokenizer, self._body, self._prompt = model.engine.tokenizer, body, request.prompt
        self._n_characters = 0  # of the completion so far
        self._header = {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.alias,
            "system_fingerprint": BUILD,
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        """llama-server's `content`, beside OpenAI's four lists."""
        entries, offsets = [logprob_entry(token, self._tokenizer) for token in tokens], []
        for token in tokens:
            offsets.append(self._n_characters)
            self._n_characters += len(token.text)
        return {
            "content": entries,
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries
            ],
            "text_offset": offsets,
        }

    def _message(self, tokens: Sequence[Token], done: Done | None = None, with_prompt: bool | None = False) -> Json:
        echo = self._tokenizer.decode(self._prompt) if with_prompt else ""
        choice = {
            "index": 0,
            "text": echo + "".join(token.text for token in tokens),
            "logprobs": self._logprobs(tokens) if self._body.logprobs is not None and tokens else None,
            "finish_reason": done and ("length" if was_cut(done) else "stop"),
        }
        totals = {"usage": openai_usage(done), "timings": done.timings.report()} if done else {}
        return self._header | {"choices": [choice]} | totals

    def whole(self, tokens: Sequence[Token], done: Done) -> Json:
        return self._message(tokens, done, self._body.echo)

    def start(self) -> list[Json]:
        return [self._message([], with_prompt=True)] if self._body.echo else []

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._message([]) | prompt_progress(event)
        elif isinstance(event, Token):
            yield self._message([event])
        elif self._body.wants_usage:
            last = self._message([], event)
            yield self._header | {"choices": last["choices"]}
            yield last | {"choices": []}
        else:
            yield self._message([], event)


async def completions(http: HttpRequest) -> Response:
    model, body = loaded_model(http), await read_body(http, _CompletionsBody)
    request = await run_in_threadpool(body.turn, model)
    return await respond(http, request, _Reply(model, body, request), body)
