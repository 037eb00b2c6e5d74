"""OpenAI's `/v1/chat/completions`, and `/apply-template`, which takes the same request."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from ggtool.engine.request import Done, Progress, Request, Token
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.prompting.chat import Chat, chat_prompt
from ggtool.prompting.messages import ChatMessage
from ggtool.prompting.prepared import schema_grammar
from ggtool.prompting.transcript import Change, Part, Transcript, was_cut
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, Many, TopCount, needed, refuse_unsupported
from ggtool.server.apis.chat_bodies import MESSAGE_COUNT, ChatBody, ContentPart, OutputFormat, Verbosity, parts_of
from ggtool.server.apis.openai.tools import Definition, Invocation, ToolChoice, toolbox_of
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, Late, encoded, logprob_entry, openai_header, prompt_progress
from ggtool.text import image_marks
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.tools import RAW_INPUT, Tool, past_call


class _Call(Body):
    id: str | None = None
    function: Invocation | None = None
    custom: Invocation | None = None

    def for_template(self, field: str) -> Json:
        if self.custom:
            return past_call(self.custom.name or "", {RAW_INPUT: self.custom.input or ""}, self.id)
        function = needed(self.function, f"{field}.function")
        return past_call(function.name or "", function.arguments or {}, self.id)


class _Part(ContentPart):
    thinking: str | None = None


class _Message(Body):
    """A message of the history. Libraries replay a thought under several names, and a call in two forms."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    refusal: str | None = None
    tool_calls: Many[_Call] | None = None
    function_call: Invocation | None = None
    tool_call_id: str | None = None

    def message(self, field: str) -> ChatMessage:
        thoughts = [self.reasoning] if isinstance(self.reasoning, str) else []
        parts = [] if isinstance(self.content, list) else parts_of(field, self.content or self.refusal)
        for index, part in enumerate(self.content if isinstance(self.content, list) else ()):
            if part.type in ("thinking", "reasoning"):
                thoughts.append(part.thinking or part.text or "")
            else:
                parts += part.read(f"{field}.content.{index}")
        given = self.tool_calls or ([_Call(function=self.function_call)] if self.function_call else [])
        calls = [call.for_template(f"{field}.tool_calls.{index}") for index, call in enumerate(given)]
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        thought = self.reasoning_content or "\n".join(thoughts)
        return ChatMessage(role, parts, thought, calls, self.tool_call_id, self.name)


class _Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: Definition | None = None
    custom: Definition | None = None
    defer_loading: bool | None = None

    def tool(self, index: int) -> Tool:
        field = f"tools.{index}.{self.type}"
        definition = needed(self.function if self.type == "function" else self.custom, field)
        return definition.tool(self.type, field, is_deferred=self.defer_loading)


class _ResponseFormat(OutputFormat):
    json_schema: OutputFormat | None = None

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "json_schema" and (inner := self.json_schema):
            return schema_grammar(f"{field}.json_schema", inner.schema_ or {}, inner.strict)
        return super().grammar(field)


class ChatCompletionBody(ChatBody):
    messages: Annotated[Many[_Message], MESSAGE_COUNT]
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

    def apply_template(self, model: TextModel) -> Late:
        text = chat_prompt(model, self.chat(model)).text
        return encoded({"prompt": image_marks.shown(model.tokenizer.unmarked(text))})

    def chat(self, model: TextModel) -> Chat:
        tools = [tool.tool(index) for index, tool in enumerate(self.tools or ())]
        refuse_unsupported(
            functions=self.functions,
            audio=self.audio,
            moderation=self.moderation,
            web_search_options=self.web_search_options is not None,
        )
        if (newest := self.messages[-1]).role == "user" and newest.content is None:
            raise RequestError(f"messages.{len(self.messages) - 1}.content", "a user message needs it")
        if self.stream and (custom := next((tool for tool in tools if tool.is_custom), None)):
            raise RequestError(custom.field, "a chat stream has no form for its calls; use /v1/responses")
        return self.chat_of(
            model,
            [given.message(f"messages.{index}") for index, given in enumerate(self.messages)],
            toolbox_of(tools, self.tool_choice, self.parallel_tool_calls),
            self.response_format.grammar("response_format") if self.response_format else None,
            self.verbosity,
        )

    def base_request(self, model: TextModel) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        return self.request(model, self.top_logprobs or 0, self.max_completion_tokens)


def _call(part: Part) -> Json:
    if part.is_custom:
        return {"id": f"call_{part.id}", "type": "custom", "custom": {"name": part.name, "input": part.raw_input}}
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": part.text}}


class ChatCompletionReply(Reply):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, body: ChatCompletionBody, model: TextModel) -> None:
        prepared, new_parser = body.prepare(model)
        super().__init__(model, body, [prepared])
        self._transcripts, self._wants_logprobs = [Transcript(new_parser()) for _ in self.requests], body.logprobs
        self._header = openai_header("chatcmpl-", model.alias)

    @property
    def _transcript(self) -> Transcript:
        return self._transcripts[self.index]

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        return {"content": list(map(logprob_entry, tokens))} if self._wants_logprobs else None

    def _finish_reason(self, index: int) -> str:
        has_calls = self._transcripts[index].has_whole_calls
        return "length" if was_cut(self.dones[index]) else "tool_calls" if has_calls else "stop"

    def _figures(self, index: int) -> Json:
        """Return our own fields. A choice's `stop_type` tells a full context from the limit of tokens."""
        return {"stop_type": self.dones[index].reason, "seed": self.dones[index].seed, "timings": self.timings.report()}

    def _usage(self) -> Json:
        details = {"reasoning_tokens": sum(transcript.parser.n_thought_tokens for transcript in self._transcripts)}
        return self.openai_usage() | {"completion_tokens_details": details}

    def _choice(self, index: int) -> Json:
        transcript = self._transcripts[index]
        calls = list(map(_call, transcript.calls))
        extras = {"reasoning_content": transcript.text_of("thought"), "tool_calls": calls}
        message = {"role": "assistant", "content": transcript.text_of("text") or (None if calls else "")}
        return {
            "index": index,
            "message": message | {name: value for name, value in extras.items() if value},
            "finish_reason": self._finish_reason(index),
            "logprobs": self._logprobs(self.tokens[index]),
        }

    def whole(self) -> Json:
        return self._header | {
            "object": "chat.completion",
            "choices": list(map(self._choice, range(len(self.requests)))),
            "usage": self._usage(),
            **self._figures(0),
        }

    def _chunk(self, delta: Json, **fields: object) -> Json:
        choice = {"index": self.index, "delta": delta, "finish_reason": None} | fields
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
            last = self._chunk({}, finish_reason=self._finish_reason(self.index))
            if self.wants_usage and self.is_complete:
                yield last
                last = last | {"choices": [], "usage": self._usage()}
            yield last | self._figures(self.index)
