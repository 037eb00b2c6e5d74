"""What the three chat APIs share in a request."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from ggtool.chat.turn import Chat, notice, plan_turn
from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.recipe.server_keys import Effort
from ggtool.server.bodies import Body, GenerationBody, needed, schema_grammar
from ggtool.server.transcript import Transcript
from ggtool.server.wire import Json
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.history import Message, with_one_leading_system
from ggtool.text.tools import Toolbox

Verbosity = Literal["low", "medium", "high"]
_VERBOSITY_LINES = {"low": "Keep your answers brief.", "high": "Give detailed answers."}
_UNREAD = "unread"  # in a message, the field of its first part that is not text
SchemaField = Annotated[Json | None, Field(alias="schema")]  # the name is taken by pydantic


class ContentPart(Body):
    type: str
    text: str | None = None
    refusal: str | None = None

    def read(self, field: str) -> str | None:
        """None if it is not text."""
        if self.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            return needed(self.text, f"{field}.text")
        return needed(self.refusal, f"{field}.refusal") if self.type == "refusal" else None


def message_of(role: str, parts: str | Sequence[tuple[str, ContentPart]] | None, **others: object) -> Message:
    """Each part comes with its field. One that is not text leaves a placeholder."""
    message: Message = {"role": "system" if role == "developer" else role}
    texts = [parts] if isinstance(parts, str) else []
    for field, part in () if isinstance(parts, str) else parts or ():
        if (text := part.read(field)) is None:
            message.setdefault(_UNREAD, field)
            text = f"[{part.type} omitted: this model reads only text]"
        texts.append(text)
    return message | {"content": "\n".join(texts)} | {key: value for key, value in others.items() if value}


def located(field: str, content: str | Sequence[ContentPart] | None) -> str | list[tuple[str, ContentPart]] | None:
    if content is None or isinstance(content, str):
        return content
    return [(f"{field}.{index}", part) for index, part in enumerate(content)]


def _as_read(messages: list[Message]) -> list[Message]:
    """A user who has just sent an image should hear that it is not seen. Refusing one that a tool gave, or one in
    the history, would fail every later turn too."""
    roles = [message["role"] for message in messages[-2:]]
    if roles[-1] == "user" and roles[0] != "tool" and _UNREAD in messages[-1]:
        raise RequestError(f"{messages[-1][_UNREAD]}.type", "this model reads only text")
    for message in messages:
        if field := message.pop(_UNREAD, None):
            notice(f"{field} is not text, so the model sees a placeholder")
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
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | bool | None = None
    output_config: OutputConfig | None = None
    thinking_budget_tokens: Count | None = None
    reasoning_budget_tokens: Count | None = None

    @abstractmethod
    def chat(self, model: LoadedModel) -> Chat: ...

    @abstractmethod
    def base_request(self, model: LoadedModel) -> Request:
        """With no prompt."""

    def turn(self, model: LoadedModel) -> tuple[Request, Transcript]:
        request, parser = plan_turn(model, self.chat(model), self.base_request(model))
        return request, Transcript(parser)

    def _variables(self, model: LoadedModel) -> Json:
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
        model: LoadedModel,
        messages: list[Message],
        toolbox: Toolbox,
        grammar: Grammar | None,
        verbosity: Verbosity | None = None,
    ) -> Chat:
        messages = _as_read(messages)
        if verbosity in _VERBOSITY_LINES:
            messages = with_one_leading_system(messages, _VERBOSITY_LINES[verbosity])
        budgets = (self.reasoning_budget_tokens, self.thinking_budget_tokens, -1)
        budget = next(budget for budget in budgets if budget is not None)
        return Chat(messages, self._variables(model), toolbox, self.answer_grammar(grammar), budget)
