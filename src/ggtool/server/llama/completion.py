"""llama-server's `/completion`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ggtool.chat.turn import constrained
from ggtool.engine.request import Done, Progress, Request, Token
from ggtool.engine.settings import Sampling
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.server.bodies import GenerationBody, Many, TopCount, read_body
from ggtool.server.generation import Reply, Update, respond
from ggtool.server.state import loaded_model
from ggtool.server.wire import Json, logprob_entry, prompt_progress
from ggtool.text.grammars.constraint import AnswerRule


class PromptBody(GenerationBody):
    def completing(self, model: LoadedModel, parts: Sequence[int | str], n_probs: int) -> Request:
        """No template applies, and a grammar holds from the first token."""
        model.engine.check_prompt_text("".join(part for part in parts if isinstance(part, str)))
        tokens: list[int] = []
        for index, part in enumerate(parts):
            tokens += model.engine.tokenizer.encode(part, add_bos=index == 0) if isinstance(part, str) else [part]
        return constrained(model, self.request(model, tokens, n_probs), None, AnswerRule(self.answer_grammar()))


class _CompletionBody(PromptBody):
    prompt: str | Many[int | str]
    n_probs: TopCount | None = None
    return_tokens: bool | None = None
    response_fields: Many[str] | None = None


def generation_settings(sampling: Sampling, max_tokens: int) -> Json:
    biases = [
        {"token": token, "bias": bias if math.isfinite(bias) else False} for token, bias in sampling.logit_bias.items()
    ]
    return asdict(sampling) | {"logit_bias": biases, "n_predict": max_tokens, "max_tokens": max_tokens}


def _select(reply: Json, paths: list[str]) -> Json:
    """A path names a field, or a nested one as `outer/inner`. Those that do not exist are left out."""
    selected = {}
    for path in paths:
        value: Any = reply
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


class _Reply(Reply):
    def __init__(self, model: LoadedModel, body: _CompletionBody, request: Request) -> None:
        self._model, self._body, self._request = model, body, request
        self._n_sent = 0

    def _content(self, tokens: Sequence[Token], with_ids: bool) -> Json:
        content = {
            "index": 0,
            "content": "".join(token.text for token in tokens),
            "tokens": [token.id for token in tokens] if with_ids else [],
            "tokens_evaluated": len(self._request.prompt),
        }
        if self._request.n_probs and tokens:
            content["completion_probabilities"] = [
                logprob_entry(token, self._model.engine.tokenizer) for token in tokens
            ]
        return content

    def whole(self, tokens: Sequence[Token], done: Done) -> Json:
        request = self._request
        settings = generation_settings(request.sampling, request.max_tokens)
        reply = self._content(tokens, bool(self._body.return_tokens)) | {
            "model": self._model.alias,
            "stop": True,
            "stop_type": "limit" if done.reason == "context" else done.reason,
            "stopping_word": done.stop_word or "",
            "truncated": done.reason == "context",
            "tokens_predicted": done.timings.n_predicted,
            "tokens_cached": done.timings.n_cached,
            "id_slot": done.slot,
            "generation_settings": settings | {"seed": done.seed, "stop": request.stop, "n_probs": request.n_probs},
            "timings": done.timings.report(),
        }
        return _select(reply, self._body.response_fields) if self._body.response_fields else reply

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._content([], with_ids=True) | {"stop": False, "tokens_predicted": 0} | prompt_progress(event)
        elif isinstance(event, Done):
            yield self.whole([], event)
        else:
            self._n_sent += 1
            yield self._content([event], with_ids=True) | {"stop": False, "tokens_predicted": self._n_sent}


async def completion(http: HttpRequest) -> Response:
    model, body = loaded_model(http), await read_body(http, _CompletionBody)
    parts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    request = await run_in_threadpool(body.completing, model, parts, body.n_probs or 0)
    return await respond(http, request, _Reply(model, body, request), body)
