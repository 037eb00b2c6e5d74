"""Declares what the three chat APIs share in a request."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, get_args

from annotated_types import Len
from pydantic import Field

from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.prompting.chat import Chat, chat_prompt, prepare_chat
from ggtool.prompting.images import SentImage, with_pictures
from ggtool.prompting.messages import Attachment, ChatMessage, MessagePart, ToolReference
from ggtool.prompting.notices import notice
from ggtool.prompting.prepared import PreparedRequest, schema_grammar
from ggtool.recipe.server_keys import Effort
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, GenerationBody, needed
from ggtool.server.apis.wire import Json, Late, encoded
from ggtool.text.chat_template import Ending
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import Toolbox

Verbosity = Literal["low", "medium", "high"]
_VERBOSITY_LINES = {"low": "Keep your answers brief.", "high": "Give detailed answers."}
MAX_MESSAGES = 1 << 16  # a message takes five tokens or more
MESSAGE_COUNT = Len(1, MAX_MESSAGES)
MAX_TOKENIZED = 8 << 20  # characters, where no context bounds them
SchemaField = Annotated[Json | None, Field(alias="schema")]  # the name is taken by pydantic


def check_tokenized(field: str, *texts: str) -> None:
    if sum(map(len, texts)) > MAX_TOKENIZED:
        raise RequestError(field, f"it is longer than the limit of {MAX_TOKENIZED} characters")


class ContentPart(Body):
    type: str
    text: str | None = None
    refusal: str | None = None
    name: str | None = None
    tool_name: str | None = None
    image_url: Any = None

    def take_image_address(self) -> object:
        """Return an image's address and forget it, since it may hold megabytes."""
        given, self.image_url = self.image_url, None
        return given.get("url") if isinstance(given, dict) else given

    @cached_property
    def image(self) -> SentImage | None:
        if self.type not in ("image_url", "input_image", "image", "computer_screenshot"):
            return None
        return SentImage(address if isinstance(address := self.take_image_address(), str) else "")

    def images(self) -> Iterator[SentImage]:
        return iter([self.image]) if self.image else super().images()

    def read(self, field: str) -> list[MessagePart]:
        """Read the part. A missing text is empty: to refuse it in a history would fail every later turn."""
        if self.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
            return [self.text or self.refusal or ""]
        if self.type == "tool_reference":
            return [ToolReference(self.tool_name or self.name or "")]
        return [Attachment(field, self.type, self.image.reading if self.image else None)]


def parts_of(field: str, content: str | Sequence[ContentPart] | None) -> list[MessagePart]:
    if isinstance(content, str):
        return [content]
    return [part for index, given in enumerate(content or ()) for part in given.read(f"{field}.{index}")]


def leave_out_hosted(fields: list[str], may_refuse: bool) -> None:
    """Pass over tools that a vendor runs, such as web search, which agents offer beside their own."""
    if fields and may_refuse:
        raise RequestError(f"{fields[0]}.type", "this server runs no tools of its own")
    for field in fields:
        notice("%s is a tool for the server to run, so the model is not offered it", field)


class OutputFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: SchemaField = None
    strict: bool | None = None

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "text" or not self.model_fields_set & {"type", "schema_"}:
            return None
        if self.type == "json_object":
            return schema_grammar(field, self.schema_ or {"type": "object"})
        return schema_grammar(field, needed(self.schema_, f"{field}.schema"), self.strict)


class Reasoning(Body):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class ChatBody(GenerationBody):
    count_fields: ClassVar[Json] = {}  # beside a count of tokens

    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | bool | None = None
    output_config: OutputConfig | None = None
    thinking_budget_tokens: Count | None = None
    reasoning_budget_tokens: Count | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None

    @abstractmethod
    def chat(self, model: TextModel) -> Chat: ...

    @abstractmethod
    def base_request(self, model: TextModel) -> Request:
        """Make the engine's request, with no prompt yet."""

    def prepare(self, model: TextModel) -> tuple[PreparedRequest, Callable[[], ReplyParser]]:
        return prepare_chat(model, self.chat(model), self.base_request(model))

    def count_tokens(self, model: TextModel) -> Late:
        chat = self.chat(model)
        texts = (part for message in chat.messages for part in message.parts if isinstance(part, str))
        check_tokenized("messages", *texts)  # before they are rendered
        model.check_huge_prompt([part for message in chat.messages for part in message.parts])
        prompt = chat_prompt(model, chat)
        check_tokenized("messages", prompt.text)
        return encoded(self.count_fields | {"input_tokens": len(prompt.tokens)})

    def _ending(self, model: TextModel, last: ChatMessage) -> Ending:
        adds = self.add_generation_prompt
        if adds is None:
            adds = (self.chat_template_kwargs or {}).get("add_generation_prompt")
        if not self.continue_final_message:
            is_off = self.continue_final_message is False or not model.settings.prefill_assistant
            return "none" if adds is False else "new_turn" if is_off else "auto"
        if adds or last.role != "assistant" or last.tool_calls:
            raise RequestError("continue_final_message", "it needs a final assistant message, and no generation prompt")
        return "auto"

    def _variables(self, model: TextModel) -> Json:
        variables = {key: value for key, value in (self.chat_template_kwargs or {}).items() if value is not None}
        if not isinstance(variables.get("enable_thinking", False), bool | int):
            raise RequestError("chat_template_kwargs.enable_thinking", "Input should be a valid boolean")
        reasoning = self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning()
        if isinstance(self.reasoning, bool):
            variables["enable_thinking"] = self.reasoning
        if reasoning.context in ("current_turn", "all_turns"):
            variables["preserve_thinking"] = reasoning.context == "all_turns"
        for field, effort in (
            ("output_config.effort", self.output_config and self.output_config.effort),
            ("reasoning.effort", reasoning.effort),
            ("reasoning_effort", self.reasoning_effort),
        ):
            if effort is None:
                continue
            if effort not in get_args(Effort) and not model.settings.reasoning_effort_allow:
                raise RequestError(field, f"it is not one of {', '.join(get_args(Effort))}")
            variables["reasoning_effort"] = effort
        return variables

    def chat_of(
        self,
        model: TextModel,
        messages: list[ChatMessage],
        toolbox: Toolbox,
        grammar: Grammar | None,
        verbosity: Verbosity | None = None,
    ) -> Chat:
        messages = with_pictures(model, messages or [ChatMessage("user")])
        budget = self.thinking_budget_tokens if self.reasoning_budget_tokens is None else self.reasoning_budget_tokens
        grammar, ending = self.answer_grammar(model, grammar), self._ending(model, messages[-1])
        own_sampling, instruction = set(self.own_sampling()), _VERBOSITY_LINES.get(verbosity or "", "")
        return Chat(messages, self._variables(model), toolbox, grammar, budget, ending, own_sampling, instruction)
