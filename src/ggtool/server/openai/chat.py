"""OpenAI's `/v1/chat/completions`, and `/apply-template`, which takes the same request."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from annotated_types import MinLen
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ggtool.chat.turn import Chat, chat_prompt
from ggtool.engine.request import Done, Progress, Request, Token
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.server.bodies import Body, Many, TopCount, needed, read_body, refuse_unsupported, schema_grammar
from ggtool.server.chat_bodies import ChatBody, ContentPart, OutputFormat, Verbosity, located, message_of
from ggtool.server.generation import Reply, Update, respond
from ggtool.server.openai.tools import Definition, ToolChoice, toolbox_of
from ggtool.server.state import loaded_model
from ggtool.server.transcript import Change, Part, Transcript
from ggtool.server.wire import BUILD, Json, JsonResponse, logprob_entry, new_id, openai_usage, prompt_progress, was_cut
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.history import Message
from ggtool.text.tools import RAW_INPUT, Tool, past_call


class _Invocation(Body):
    name: str
    arguments: str | Json | None = None
    input: str | None = None


class _Call(Body):
    id: str | None = None
    function: _Invocation | None = None
    custom: _Invocation | None = None

    def for_template(self, field: str) -> Json:
        if self.custom:
            return past_call(self.custom.name, {RAW_INPUT: self.custom.input or ""}, self.id)
        function = needed(self.function, f"{field}.function")
        return past_call(function.name, function.arguments or {}, self.id)


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[_Call] | None = None
    tool_call_id: str | None = None

    def for_template(self, field: str) -> Message:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{field}.content", f"a {self.role} message needs it")
        return message_of(
            self.role,
            located(f"{field}.content", self.content),
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[call.for_template(f"{field}.tool_calls.{i}") for i, call in enumerate(self.tool_calls or ())],
            tool_call_id=self.tool_call_id,
        )


class _Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: Definition | None = None
    custom: Definition | None = None

    def tool(self, index: int) -> Tool:
        field = f"tools.{index}.{self.type}"
        return needed(self.function if self.type == "function" else self.custom, field).tool(self.type, field)


class _ResponseFormat(OutputFormat):
    json_schema: OutputFormat | None = None

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "json_schema" and (inner := self.json_schema):
            return schema_grammar(f"{field}.json_schema", inner.schema_ or {}, inner.strict)
        return super().grammar(field)


class _ChatBody(ChatBody):
    messages: Annotated[Many[_Message], MinLen(1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Many[_Tool] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    verbosity: Verbosity | None = None
    modalities: Many[Literal["text"]] | None = None
    functions: Any = None
    audio: Any = None
    moderation: Any = None
    web_search_options: Any = None

    def chat(self, model: LoadedModel) -> Chat:
        tools = [tool.tool(index) for index, tool in enumerate(self.tools or ())]
        refuse_unsupported(
            functions=self.functions,
            audio=self.audio,
            moderation=self.moderation,
            web_search_options=self.web_search_options is not None,
        )
        if self.stream and (custom := next((tool for tool in tools if tool.is_custom), None)):
            raise RequestError(custom.field, "a chat stream has no form for its calls; use /v1/responses")
        return self.chat_of(
            model,
            [message.for_template(f"messages.{index}") for index, message in enumerate(self.messages)],
            toolbox_of(tools, self.tool_choice, self.parallel_tool_calls),
            self.response_format.grammar("response_format") if self.response_format else None,
            self.verbosity,
        )

    def base_request(self, model: LoadedModel) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        return self.request(model, [], self.top_logprobs or 0, self.max_completion_tokens)


def _call(part: Part) -> Json:
    if part.is_custom:
        return {"id": f"call_{part.id}", "type": "custom", "custom": {"name": part.name, "input": part.raw_input}}
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": part.text}}


class _Reply(Reply):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, model: LoadedModel, body: _ChatBody, transcript: Transcript) -> None:
        self._tokenizer, self._body, self._transcript = model.engine.tokenizer, body, transcript
        self._header = {
            "id": new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": model.alias,
            "system_fingerprint": BUILD,
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        return {"content": [logprob_entry(token, self._tokenizer) for token in tokens]} if self._body.logprobs else None

    def _finish_reason(self, done: Done) -> str:
        return "length" if was_cut(done) else "tool_calls" if self._transcript.has_whole_calls else "stop"

    def _usage(self, done: Done) -> Json:
        details = {"reasoning_tokens": self._transcript.parser.n_thought_tokens}
        return openai_usage(done) | {"completion_tokens_details": details}

    def whole(self, tokens: Sequence[Token], done: Done) -> Json:
        transcript = self._transcript
        transcript.take_all(tokens, done)
        calls = list(map(_call, transcript.calls))
        extras = {"reasoning_content": transcript.text_of("thought"), "tool_calls": calls}
        message = {"role": "assistant", "content": transcript.text_of("text") or (None if calls else "")}
        choice = {
            "index": 0,
            "message": message | {name: value for name, value in extras.items() if value},
            "finish_reason": self._finish_reason(done),
            "logprobs": self._logprobs(tokens),
        }
        return self._header | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(done),
            "timings": done.timings.report(),
        }

    def _chunk(self, delta: Json, **fields: object) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": None} | fields
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}

    def _delta(self, change: Change) -> Json:
        action, part, text = change
        if part.kind != "call":
            return {"content" if part.kind == "text" else "reasoning_content": text} if text else {}
        call = _call(part) if action == "open" else {"function": {"arguments": text}}
        return {} if action == "close" else {"tool_calls": [{"index": len(self._transcript.calls) - 1} | call]}

    def start(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant", "content": None})

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._chunk({}) | prompt_progress(event)
            return
        logprobs = self._logprobs([event]) if isinstance(event, Token) else None
        deltas = list(filter(None, map(self._delta, self._transcript.take(event)))) or [{}] * bool(logprobs)
        for index, delta in enumerate(deltas):
            yield self._chunk(delta, logprobs=None if index else logprobs)
        if isinstance(event, Done):
            last = self._chunk({}, finish_reason=self._finish_reason(event))
            if self._body.wants_usage:
                yield last
                last = last | {"choices": [], "usage": self._usage(event)}
            yield last | {"timings": event.timings.report()}


async def chat_completions(http: HttpRequest) -> Response:
    model, body = loaded_model(http), await read_body(http, _ChatBody)
    request, transcript = await run_in_threadpool(body.turn, model)
    return await respond(http, request, _Reply(model, body, transcript), body)


async def apply_template(http: HttpRequest) -> Response:
    model, body = loaded_model(http), await read_body(http, _ChatBody)
    prompt = await run_in_threadpool(lambda: chat_prompt(model, body.chat(model)))
    return JsonResponse({"prompt": model.engine.tokenizer.unmarked(prompt.text)})
