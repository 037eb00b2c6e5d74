"""What the three chat APIs share in a request."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

from annotated_types import Len
from pydantic import Field

from ggtool.chat.turn import Chat, Turn, chat_prompt, notice, plan_turn
from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.recipe.server_keys import Effort
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import Body, GenerationBody, needed, schema_grammar
from ggtool.server.images import NO_ENCODER, carried, with_marks
from ggtool.server.wire import Json, Late, encoded
from ggtool.text.chat_template import Ending
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.history import TEXTS, Message, with_one_leading_system
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import Toolbox, to_json

Verbosity = Literal["low", "medium", "high"]
_VERBOSITY_LINES = {"low": "Keep your answers brief.", "high": "Give detailed answers."}
_UNREAD = "unread"  # in a message, the field of each part that is not text, and whether it is an image
_REFERENCE = re.compile("\udffd(.*?)\udffd", re.DOTALL)  # a lone surrogate is in no valid input
MESSAGE_COUNT = Len(1, 1 << 15)
MAX_TOKENIZED = 8 << 20  # characters, where no context bounds them
SchemaField = Annotated[Json | None, Field(alias="schema")]  # the name is taken by pydantic


def reference_to(tool_name: str) -> str:
    """Stands in a message for the tool's definition."""
    return f"\udffd{tool_name}\udffd"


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

    def image_address(self) -> str | None:
        """None if it is no image, and empty if it is one that comes without its content."""
        if self.type not in ("image_url", "input_image", "image"):
            return None
        address = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        return address if isinstance(address, str) else ""

    def read(self, field: str) -> str | None:
        """None if it is not text."""
        if self.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            return needed(self.text, f"{field}.text")
        if self.type == "tool_reference":
            return reference_to(needed(self.tool_name or self.name, f"{field}.tool_name"))
        return needed(self.refusal, f"{field}.refusal") if self.type == "refusal" else None


def message_of(role: str, parts: str | Sequence[tuple[str, ContentPart]] | None, **others: object) -> Message:
    """Each part comes with its field. One that is not text is carried in the text, for `chat_of`."""
    message: Message = {"role": "system" if role == "developer" else role}
    texts = [parts] if isinstance(parts, str) else []
    for field, part in () if isinstance(parts, str) else parts or ():
        if (text := part.read(field)) is None:
            text = carried(field, part.type, address := part.image_address())
            message.setdefault(_UNREAD, []).append((field, address is not None))
        texts.append(text)
    return message | {"content": "\n".join(texts)} | {key: value for key, value in others.items() if value}


def located(field: str, content: str | Sequence[ContentPart] | None) -> str | list[tuple[str, ContentPart]] | None:
    if content is None or isinstance(content, str):
        return content
    return [(f"{field}.{index}", part) for index, part in enumerate(content)]


def _refuse_what_is_unseen(messages: list[Message], reads_images: bool) -> None:
    """A user who has just sent an image should hear that it is not seen. Refusing one that a tool gave, or one in
    the history, would fail every later turn too."""
    roles, unread = [message["role"] for message in messages[-2:]], [each.pop(_UNREAD, ()) for each in messages]
    for field, is_image in unread[-1] if roles[-1] == "user" and roles[0] != "tool" else ():
        if not is_image:
            raise RequestError(f"{field}.type", "this model reads only text" + " and images" * reads_images)
        if not reads_images:
            raise RequestError(f"{field}.type", NO_ENCODER)


def _with_definitions(messages: list[Message], toolbox: Toolbox) -> list[Message]:
    """A deferred tool is shown where it is first referred to, so that finding one leaves the prompt before it alone."""
    unseen = {tool.name: tool for tool in toolbox.tools if tool.is_deferred}

    def define(found: re.Match[str]) -> str:
        if (tool := unseen.pop(found[1], None)) is None:
            return found[1]
        return f"<additional_tools>\n{to_json(tool.for_template()['function'])}\n</additional_tools>"

    for message in messages:
        message.update({key: _REFERENCE.sub(define, message[key]) for key in TEXTS if key in message})
    return messages


def leave_out_hosted(fields: list[str], n_others: int) -> None:
    """Agents offer tools that a vendor runs, such as web search, beside their own. A model may pass over any."""
    if fields and not n_others:
        raise RequestError(f"{fields[0]}.type", "this server runs no tools of its own")
    for field in fields:
        notice(f"{field} is a tool for the server to run, so the model is not offered it")


class OutputFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: SchemaField = None
    strict: bool | None = None

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "text":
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

    def has_grammar(self, model: TextModel) -> bool:
        return super().has_grammar(model) or bool(self.output_config and self.output_config.format)

    @abstractmethod
    def chat(self, model: TextModel) -> Chat: ...

    @abstractmethod
    def base_request(self, model: TextModel) -> Request:
        """With no prompt."""

    def turn(self, model: TextModel) -> tuple[Turn, Callable[[], ReplyParser]]:
        return plan_turn(model, self.chat(model), self.base_request(model))

    def count_tokens(self, model: TextModel) -> Late:
        chat = self.chat(model)
        check_tokenized("messages", *(message["content"] for message in chat.messages))  # before they are rendered
        prompt = chat_prompt(model, chat)
        check_tokenized("messages", prompt.text)
        return encoded(self.count_fields | {"input_tokens": len(prompt.tokens)})

    def _ending(self, model: TextModel, messages: list[Message]) -> Ending:
        adds = self.add_generation_prompt
        if adds is None:
            adds = (self.chat_template_kwargs or {}).get("add_generation_prompt")
        if not self.continue_final_message:
            is_off = self.continue_final_message is False or not model.settings.prefill_assistant
            return "none" if adds is False else "new_turn" if is_off else "auto"
        if adds or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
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
        messages: list[Message],
        toolbox: Toolbox,
        grammar: Grammar | None,
        verbosity: Verbosity | None = None,
    ) -> Chat:
        messages = messages or [message_of("user", "")]
        _refuse_what_is_unseen(messages, model.image_reader is not None)
        messages, pictures = with_marks(model, messages)
        messages = _with_definitions(messages, toolbox)
        if verbosity in _VERBOSITY_LINES:
            messages = with_one_leading_system(messages, _VERBOSITY_LINES[verbosity])
        budget = self.thinking_budget_tokens if self.reasoning_budget_tokens is None else self.reasoning_budget_tokens
        grammar, ending = self.answer_grammar(model, grammar), self._ending(model, messages)
        own_sampling = set(self.own_sampling())
        return Chat(messages, self._variables(model), toolbox, grammar, budget, ending, own_sampling, pictures)
