"""The requests of Ollama's `/api/chat` and `/api/generate`. Each is put in the fields that the chat APIs share."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from annotated_types import Interval, MaxLen
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from ggtool.engine.request import Request, check_tokens
from ggtool.engine.settings import Count, Penalty, Probability, RepeatPenalty, Seed, Temperature, TopK
from ggtool.errors import RequestError
from ggtool.prompting.chat import Chat
from ggtool.prompting.infill import infill_prompt
from ggtool.prompting.messages import Attachment, ChatMessage, MessagePart
from ggtool.prompting.prepared import PreparedRequest, schema_grammar
from ggtool.recipe.server_keys import Effort
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, ImageList, Many, Stops, TopCount, refuse_unsupported
from ggtool.server.apis.chat_bodies import MAX_MESSAGES, ChatBody
from ggtool.server.apis.llama.completion import with_prompt
from ggtool.server.apis.openai.tools import Definition, Invocation
from ggtool.server.apis.wire import Json
from ggtool.text.grammars.constraint import AnswerRule
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import Toolbox, past_call

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(f"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern}){{1,7}})")
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # which editors send for a raw prompt


def _seconds(given: object) -> object:
    """Read a duration as Go writes it, such as `1h30m`."""
    if not isinstance(given, str):
        return given
    if not _DURATION.fullmatch(given):
        raise ValueError('it is a number of seconds, or a duration such as "30s", "5m" or "1h30m"')
    terms = [float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(given)]
    return sum(terms) * (-1 if given.startswith("-") else 1) if terms else float(given)


def _lower_case(given: object) -> object:
    return given.lower() if isinstance(given, str) else given


class _Options(Body):
    """The options that shape a reply. Those for loading a model, such as `num_ctx`, are the server's to decide."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Annotated[float | None, Interval(ge=1)] = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: RepeatPenalty | None = None
    repeat_last_n: Count | None = None
    stop: Stops | None = None
    max_tokens: Annotated[int, Interval(le=2**31 - 1)] | None = Field(None, alias="num_predict")  # negative: no limit


class _Images(ImageList):
    multimodal_data: Many[str] | None = Field(None, alias="images")

    def attachments(self, field: str) -> list[Attachment]:
        return [Attachment(f"{field}.{index}", "image", each.reading) for index, each in enumerate(self.sent_images)]


class OllamaBody(ChatBody):
    is_chat: ClassVar[bool]

    model: Annotated[str, MaxLen(4096)] | None = None
    options: _Options | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Effort | None = None
    keep_alive: Annotated[FiniteFloat, BeforeValidator(_seconds)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    @model_validator(mode="after")
    def _fill_shared_fields(self) -> Self:
        shared: Json = {"stream": self.stream is not False} | (vars(self.options) if self.options else {})
        if self.think is not None:
            shared["reasoning"] = bool(self.think)
        if isinstance(self.think, str):
            shared["reasoning_effort"] = self.think
        vars(self).update({name: value for name, value in shared.items() if value is not None})
        return self

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it asks for no reply, and so only loads or unloads its model."""

    @property
    def idle_seconds(self) -> float | None:
        """How long the model is to stay loaded after this request, if that says."""
        return math.inf if self.keep_alive is not None and self.keep_alive < 0 else self.keep_alive

    def _format_grammar(self) -> Grammar | None:
        if isinstance(self.format, dict):
            return schema_grammar("format", self.format)
        return schema_grammar("format", {"type": "object"}) if self.format else None

    def base_request(self, model: TextModel) -> Request:
        refuse_unsupported(n=(self.n or 1) > 1)
        return self.request(model, (self.top_logprobs or 0) if self.logprobs else 0)

    def prepare_reply(self, model: TextModel) -> tuple[PreparedRequest, Callable[[], ReplyParser] | None]:
        """Return the engine's request, and what makes the reply's parser, unless its text is taken as it comes."""
        return self.prepare(model)


class _Call(Body):
    id: str | None = None
    function: Invocation

    def for_template(self) -> Json:
        """Most clients send no ids, so the tool's name stands in, and pairs the call with its result."""
        name = self.function.name or ""
        return past_call(name, self.function.arguments or {}, self.id or name)


class _Message(_Images):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower_case)]
    content: str | None = None
    thinking: str | None = None
    tool_calls: Many[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self, field: str) -> ChatMessage:
        parts: list[MessagePart] = [*self.attachments(f"{field}.images"), self.content or ""]
        calls, call_id = [call.for_template() for call in self.tool_calls or ()], self.tool_call_id or self.tool_name
        return ChatMessage(self.role, parts, self.thinking or "", calls, call_id, self.tool_name)


class _Tool(Body):
    function: Definition


class OllamaChatBody(OllamaBody):
    is_chat = True

    messages: Annotated[Many[_Message], MaxLen(MAX_MESSAGES)] | None = None
    tools: Many[_Tool] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def chat(self, model: TextModel) -> Chat:
        tools = [tool.function.tool("function", f"tools.{at}.function") for at, tool in enumerate(self.tools or ())]
        messages = [given.message(f"messages.{index}") for index, given in enumerate(self.messages or ())]
        return self.chat_of(model, messages, Toolbox(tools), self._format_grammar())


class GenerateBody(_Images, OllamaBody):
    is_chat = False

    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    raw: bool | None = None
    context: Many[int] | None = None  # the tokens of earlier turns, from the last reply

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.multimodal_data)

    def chat(self, model: TextModel) -> Chat:
        system = [ChatMessage("system", [self.system])] if self.system else []
        question = ChatMessage("user", [*self.attachments("images"), self.prompt or ""])
        return self.chat_of(model, [*system, question], Toolbox(), self._format_grammar())

    def _without_template(self, model: TextModel) -> PreparedRequest:
        for field, value in (("system", self.system), ("context", self.context), ("images", self.sent_images)):
            if value:
                raise RequestError(field, f"it cannot be combined with {'a suffix' if self.suffix else 'a raw prompt'}")
        text = self.prompt or ""
        prompt = infill_prompt(model, text, self.suffix) if self.suffix else text
        answer = AnswerRule(self.answer_grammar(model, self._format_grammar()))
        return PreparedRequest(with_prompt(model, self.base_request(model), prompt), None, answer)

    def prepare_reply(self, model: TextModel) -> tuple[PreparedRequest, Callable[[], ReplyParser] | None]:
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            raise RequestError("template", "this server runs no Go templates; send the finished prompt, with `raw`")
        if self.raw or self.template or self.suffix:
            return self._without_template(model), None
        prepared, new_parser = self.prepare(model)
        if self.context:
            check_tokens("context", self.context, model.n_vocab)
            turn, tokenizer = prepared.request.prompt, model.tokenizer
            prompt = [*self.context, *turn[tokenizer.adds_bos and turn[0] == tokenizer.bos :]]
            model.room_after(len(prompt))
            prepared = replace(prepared, request=replace(prepared.request, prompt=prompt))
        return prepared, new_parser
