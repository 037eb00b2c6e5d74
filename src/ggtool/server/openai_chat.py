"""OpenAI's `/v1/chat/completions`."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from annotated_types import MinLen
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ggtool import __version__
from ggtool.engine.request import Done, Token
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.server.bodies import Body, GenerationBody, TopCount, read_body, refuse_unsupported
from ggtool.server.generation import Generation, Json, loaded_model, logprob_entry
from ggtool.text.chat_template import ChatPrompt, Effort, Message
from ggtool.text.reasoning import ThoughtSplitter
from ggtool.workflows.loaded_model import LoadedModel


class _TextPart(Body):
    type: Literal["text"]
    text: str


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self, index: int) -> Message:
        refuse_unsupported(**{f"messages.{index}.tool_calls": self.tool_calls})
        if self.content is None and self.role != "assistant":
            raise RequestError(f"messages.{index}.content", f"a {self.role} message needs it")
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": content or ""}
        return message | ({"reasoning_content": self.reasoning_content} if self.reasoning_content else {})


class _StreamOptions(Body):
    include_usage: bool | None = None


class _ResponseFormat(Body):
    type: str


class _ChatBody(GenerationBody):
    messages: Annotated[list[_Message], MinLen(1)]
    max_completion_tokens: Count | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: _ResponseFormat | None = None

    def prompt(self, model: LoadedModel) -> ChatPrompt:
        refuse_unsupported(
            tools=self.tools and self.tool_choice != "none",
            tool_choice=self.tool_choice not in (None, "auto", "none"),
            response_format=self.response_format and self.response_format.type != "text",
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        messages = [message.for_template(index) for index, message in enumerate(self.messages)]
        return model.template.prompt(messages, (self.chat_template_kwargs or {}) | effort)


def _usage(done: Done) -> Json:
    timings = done.timings
    n_prompt = timings.n_cached + timings.n_prompt
    return {
        "prompt_tokens": n_prompt,
        "completion_tokens": timings.n_predicted,
        "total_tokens": n_prompt + timings.n_predicted,
        "prompt_tokens_details": {"cached_tokens": timings.n_cached},
    }


def _finish_reason(done: Done) -> str:
    return "stop" if done.reason in ("eos", "word") else "length"


class _Reply:
    def __init__(self, model: LoadedModel, body: _ChatBody, prompt: ChatPrompt) -> None:
        self._tokenizer = model.engine.tokenizer
        self._body = body
        self._splitter = ThoughtSplitter(prompt.starts_in_thought)
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model.alias,
            "system_fingerprint": f"ggtool-{__version__}",
        }

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        return {"content": [logprob_entry(token, self._tokenizer) for token in tokens]} if self._body.logprobs else None

    def whole(self, tokens: list[Token], done: Done) -> Json:
        thought, answer = self._splitter.push("".join(token.text for token in tokens), is_last=True)
        message = {"role": "assistant", "content": answer} | ({"reasoning_content": thought} if thought else {})
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": _finish_reason(done),
            "logprobs": self._logprobs(tokens),
        }
        return self._header | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(done),
            "timings": done.timings.report(),
        }

    def chunk(self, delta: Json, **fields: object) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": None} | fields
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}

    def chunks(self, event: Token | Done) -> Iterator[Json]:
        thought, answer = self._splitter.push(event.text) if isinstance(event, Token) else self._splitter.push("", True)
        delta = {name: text for name, text in (("reasoning_content", thought), ("content", answer)) if text}
        logprobs = self._logprobs([event]) if isinstance(event, Token) else None
        if delta or logprobs:
            yield self.chunk(delta, logprobs=logprobs)
        if isinstance(event, Done):
            last = self.chunk({}, finish_reason=_finish_reason(event))
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield last
                last = last | {"choices": [], "usage": _usage(event)}
            yield last | {"timings": event.timings.report()}


async def chat_completions(http: HttpRequest) -> Response:
    model, body = loaded_model(http), await read_body(http, _ChatBody)
    prompt = await run_in_threadpool(body.prompt, model)
    generation = Generation(
        http, body.request(model, prompt.tokens, body.top_logprobs or 0, body.max_completion_tokens)
    )
    reply = _Reply(model, body, prompt)
    if body.stream:
        return generation.stream(
            reply.chunks, [reply.chunk({"role": "assistant", "content": None})], "data: [DONE]\n\n"
        )
    return JSONResponse(reply.whole(*await generation.collect()))
