"""The request of Anthropic's `/v1/messages`."""

import base64
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.prompting.chat import Chat
from ggtool.prompting.messages import ChatMessage, MessagePart
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, Many, Stops, needed, refuse_unsupported
from ggtool.server.apis.chat_bodies import (
    MESSAGE_COUNT,
    ChatBody,
    ContentPart,
    OutputFormat,
    leave_out_hosted,
    parts_of,
)
from ggtool.server.apis.wire import Json
from ggtool.text.tools import Tool, Toolbox, past_call, to_json

_SIGNATURE = "ggtool1:"  # then base64 of the thought, if the block does not show it


def signature(hidden_thought: str) -> str:
    return _SIGNATURE + base64.b64encode(hidden_thought.encode()).decode()


def _hidden_thought(signed: str) -> str:
    with suppress(ValueError):
        if signed.startswith(_SIGNATURE):
            return base64.b64decode(signed.removeprefix(_SIGNATURE)).decode()
    return ""


class _Source(Body):
    type: str
    data: str | None = None
    url: Any = None
    content: str | Many[ContentPart] | None = None


class _Block(ContentPart):
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    input: Json | str | None = None
    tool_use_id: str | None = None
    content: "str | Many[_Block] | Json | None" = None
    is_error: bool | None = None
    title: str | None = None
    source: _Source | str | None = None
    citations: Any = None

    def take_image_address(self) -> object:
        if not isinstance(source := self.source, _Source):
            return super().take_image_address()
        self.source = None
        return source.data if source.type == "base64" else source.url

    @property
    def wants_citations(self) -> bool:
        return isinstance(self.citations, dict) and bool(self.citations.get("enabled"))

    def _inner(self, field: str) -> list[MessagePart]:
        return parts_of(f"{field}.content", None if isinstance(self.content, dict) else self.content)

    def tool_result(self, field: str) -> ChatMessage:
        return ChatMessage("tool", self._inner(field), tool_call_id=self.tool_use_id, is_error=bool(self.is_error))

    def read(self, field: str) -> list[MessagePart]:
        source = self.source
        if self.type == "search_result":
            return list(filter(None, [self.title, str(source or ""), *self._inner(field)]))
        if self.type == "document" and isinstance(source, _Source) and source.type in ("text", "content"):
            return list(filter(None, [self.title, *parts_of(f"{field}.source.content", source.data or source.content)]))
        return super().read(field)


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block]

    def messages(self, field: str) -> list[ChatMessage]:
        """Make each tool result a message of its own, before the rest."""
        if isinstance(self.content, str):
            return [ChatMessage(self.role, [self.content])]
        results, calls, thoughts, parts = [], [], [], []
        for index, block in enumerate(self.content):
            place = f"{field}.content.{index}"
            if block.type == "tool_result":
                results.append(block.tool_result(place))
            elif block.type == "tool_use":
                calls.append(past_call(block.name or "", block.input or {}, block.id))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or _hidden_thought(block.signature or ""))
            else:
                parts += block.read(place)
        rest = ChatMessage(self.role, parts, "\n".join(thoughts), calls)
        return results + [rest] * bool(parts or calls or not results)


class _Tool(Body):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Many[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def tool(self, field: str, may_defer: bool) -> Tool:
        examples = [f"Example input: {to_json(example)}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        schema = needed(self.input_schema, f"{field}.input_schema")
        name, is_deferred = needed(self.name, f"{field}.name"), may_defer and bool(self.defer_loading)
        return Tool(field, name, description, schema, bool(self.strict), is_deferred=is_deferred)


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class MessagesBody(ChatBody):
    messages: Annotated[Many[_Message], MESSAGE_COUNT]
    system: str | Many[ContentPart] | None = None
    stop_sequences: Stops | None = None
    thinking: _Thinking | None = None
    tools: Many[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_format: OutputFormat | None = None
    container: Any = None
    mcp_servers: Any = None

    @property
    def hides_thought(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def _toolbox(self) -> Toolbox:
        given = {f"tools.{index}": tool for index, tool in enumerate(self.tools or ())}
        hosted = [field for field, tool in given.items() if tool.type not in (None, "custom")]
        leave_out_hosted(hosted, may_refuse=len(hosted) == len(given))
        choice = self.tool_choice or _ToolChoice()
        may_defer = not any("tool_search" in str(given[field].type) for field in hosted)  # else nothing finds them
        return Toolbox(
            [tool.tool(field, may_defer) for field, tool in given.items() if tool.type in (None, "custom")],
            choice.type if choice.type in ("auto", "none") else "required",
            [needed(choice.name, "tool_choice.name")] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
        )

    def chat(self, model: TextModel) -> Chat:
        refuse_unsupported(container=self.container, mcp_servers=self.mcp_servers, n=(self.n or 1) > 1)
        # Only the newest message can still be taken back.
        field, newest = f"messages.{len(self.messages) - 1}.content", self.messages[-1].content
        for index, block in enumerate(newest if isinstance(newest, list) else ()):
            refuse_unsupported(**{f"{field}.{index}.citations": block.wants_citations})
        messages = [ChatMessage("system", parts_of("system", self.system))] if self.system else []
        for index, message in enumerate(self.messages):
            messages += message.messages(f"messages.{index}")
        if self.output_config and self.output_config.format:
            grammar = self.output_config.format.grammar("output_config.format")
        else:
            grammar = self.output_format.grammar("output_format") if self.output_format else None
        chat = self.chat_of(model, messages, self._toolbox(), grammar)
        if not (thinking := self.thinking):
            return chat
        # Adaptive thinking leaves the choice to the server.
        switch = {} if thinking.type == "adaptive" else {"enable_thinking": thinking.type == "enabled"}
        budget = chat.budget if thinking.budget_tokens is None else thinking.budget_tokens
        return replace(chat, variables={**chat.variables, **switch}, budget=budget)

    def base_request(self, model: TextModel) -> Request:
        request = self.request(model, 0)
        # A stream's first event has the count of cached tokens, which comes with the first progress.
        return replace(request, stop=[*request.stop, *(self.stop_sequences or ())], report_progress=bool(self.stream))
