"""The request of OpenAI's `/v1/responses`. Nothing is stored, so each one carries the whole conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict

from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.errors import RequestError, shortened
from ggtool.prompting.chat import Chat
from ggtool.prompting.messages import ChatMessage, MessagePart, ToolReference
from ggtool.prompting.notices import notice
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, Many, TopCount, needed, refuse_unsupported
from ggtool.server.apis.chat_bodies import (
    MESSAGE_COUNT,
    ChatBody,
    ContentPart,
    OutputFormat,
    Verbosity,
    leave_out_hosted,
    parts_of,
)
from ggtool.server.apis.openai.tools import Definition, ToolChoice, full_name, toolbox_of
from ggtool.server.apis.wire import Json
from ggtool.text.tools import RAW_INPUT, Tool, past_call, to_json

TOOL_SEARCH = "tool_search"  # the name by which the model calls a client's search for tools
_OWN_SHAPES = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")  # a client ran these too


class _Tool(Definition):
    model_config = ConfigDict(extra="allow")  # the reply repeats it
    type: str
    execution: str | None = None
    tools: "Many[_Tool] | None" = None

    @property
    def is_clients_search(self) -> bool:
        return self.type == TOOL_SEARCH and self.execution == "client"


def _members(field: str, tools: Sequence[_Tool] | None) -> Iterator[tuple[str, str | None, _Tool]]:
    """Yield each tool with its field and its namespace."""
    for index, given in enumerate(tools or ()):
        if given.type != "namespace":
            yield f"{field}.{index}", None, given
        for inner, tool in enumerate(
            needed(given.tools, f"{field}.{index}.tools") if given.type == "namespace" else ()
        ):
            yield f"{field}.{index}.tools.{inner}", given.name, tool


class _Screenshot(ContentPart):
    type: Literal["computer_screenshot", "input_image"]


class _Item(Body):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[ContentPart] | None = None
    summary: Many[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: Any = None
    operation: Any = None
    output: str | Many[ContentPart] | _Screenshot | Json | Many[Json] | None = None
    tools: Many[_Tool] | None = None

    def _references(self) -> list[MessagePart]:
        return [ToolReference(full_name(space, tool.name)) for _, space, tool in _members("", self.tools) if tool.name]

    def _call(self, name: str, arguments: str | Json | None) -> ChatMessage:
        return ChatMessage("assistant", tool_calls=[past_call(name, arguments or {}, self.call_id)])

    def _result(self, field: str) -> ChatMessage:
        if isinstance(self.output, _Screenshot):
            return ChatMessage("tool", self.output.read(field), tool_call_id=self.call_id)
        output: Any = self.output or ""
        is_text = isinstance(output, str) or all(isinstance(part, ContentPart) for part in output)
        return ChatMessage("tool", parts_of(field, output if is_text else to_json(output)), tool_call_id=self.call_id)

    def message(self, field: str) -> ChatMessage | None:
        """Read the item. One that only another server can read gives None, since a client cannot take it back."""
        kind = self.type or ("item_reference" if self.id and not self.role else "message")
        if kind == "message":
            parts = parts_of(f"{field}.content", self.content)
            return ChatMessage("system" if self.role == "developer" else needed(self.role, f"{field}.role"), parts)
        if kind == "reasoning":
            parts = parts_of(f"{field}.content", self.content or self.summary)
            return ChatMessage("assistant", thought="\n".join(part for part in parts if isinstance(part, str)))
        if kind in ("function_call", "custom_tool_call"):
            name = full_name(self.namespace, self.name or "")
            return self._call(name, self.arguments if kind == "function_call" else {RAW_INPUT: self.input or ""})
        if kind in _OWN_SHAPES:
            return self._call(kind.removesuffix("_call"), to_json(self.action or self.operation))
        if kind == "tool_search_call":
            return self._call(TOOL_SEARCH, self.arguments)
        if kind == "tool_search_output":
            return ChatMessage("tool", self._references() or ["No tool was found."], tool_call_id=self.call_id)
        if kind.removesuffix("_output") in ("function_call", "custom_tool_call", *_OWN_SHAPES):
            return self._result(f"{field}.output")
        if kind == "additional_tools":
            return ChatMessage("system", self._references())
        notice("input: the model cannot read an item of the type %r", shortened(kind, 64))
        is_summary = kind == "compaction"
        return ChatMessage("user", ["[A summary of the earlier conversation is omitted.]"]) if is_summary else None


def _joined(turn: list[ChatMessage]) -> ChatMessage:
    """Make one message of the items of an assistant's turn, with an empty line between their texts."""
    parts = [part for message in turn if any(message.parts) for part in ("", *message.parts)][1:]
    thought = "\n\n".join(filter(None, (message.thought for message in turn)))
    calls = [call for message in turn for call in message.tool_calls]
    return turn[0] if len(turn) == 1 else ChatMessage("assistant", parts, thought, calls)


class _Format(OutputFormat):
    model_config = ConfigDict(extra="allow")


class _Text(Body):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(Body):
    prewarm: bool | None = None


class ResponsesBody(ChatBody):
    count_fields: ClassVar[Json] = {"object": "response.input_tokens"}

    input: str | Annotated[Many[_Item], MESSAGE_COUNT] | None = None
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Many[_Tool] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    top_logprobs: TopCount | None = None
    include: Many[str] | None = None
    metadata: Json | None = None
    prompt_cache_options: _CacheOptions | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    moderation: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    @property
    def _items(self) -> list[_Item]:
        return self.input if isinstance(self.input, list) else []

    @property
    def _n_opening(self) -> int:
        """The number of items before the conversation. Tools that they add are listed with the others."""
        is_opening = (item.role in ("system", "developer") or item.type == "additional_tools" for item in self._items)
        return len(list(takewhile(bool, is_opening)))

    def _given_tools(self) -> Iterator[tuple[str, str | None, _Tool]]:
        yield from _members("tools", self.tools)
        for index, item in enumerate(self._items):
            yield from _members(f"input.{index}.tools", item.tools)

    def spellings(self) -> dict[str, Json]:
        """Return how a call item names each tool that the model knows by another name."""
        spelt: dict[str, Json] = {}
        for _, namespace, tool in self._given_tools():
            if namespace:
                spelt[full_name(namespace, tool.name or "")] = {"namespace": namespace, "name": tool.name}
            elif tool.is_clients_search:
                spelt[TOOL_SEARCH] = {"type": "tool_search_call", "execution": "client"}
        return spelt

    def _tools(self) -> list[Tool]:
        tools: list[Tool] = []
        hosted, known, n_opening, has_search = [], set(), self._n_opening, TOOL_SEARCH in self.spellings()
        for field, namespace, given in self._given_tools():
            if given.is_clients_search:
                tool = Tool(field, TOOL_SEARCH, given.description, given.parameters)
            elif given.type in ("function", "custom"):
                tool = given.tool(given.type, field, full_name(namespace, ""))
            else:
                hosted.append(field)
                continue
            place, index = field.split(".")[:2]
            is_late = place == "input" and int(index) >= n_opening
            if place == "tools" or tool.name not in known:  # a search can find one twice
                known.add(tool.name)
                tools.append(replace(tool, is_deferred=is_late or (tool.is_deferred and has_search)))
        leave_out_hosted(hosted, may_refuse=bool(self.tools and not tools))  # the history may have brought them
        return tools

    def _messages(self) -> list[ChatMessage]:
        turns = [[ChatMessage("system", [self.instructions])]] if self.instructions else []
        if isinstance(needed(self.input, "input"), str):
            turns.append([ChatMessage("user", [str(self.input)])])
        n_opening = self._n_opening
        for index, item in enumerate(self._items):
            is_listed = item.type == "additional_tools" and index < n_opening
            if is_listed or not (message := item.message(f"input.{index}")):
                continue
            if turns and message.role == turns[-1][0].role == "assistant":
                turns[-1].append(message)
            else:
                turns.append([message])
        return list(map(_joined, turns))

    def chat(self, model: TextModel) -> Chat:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise RequestError(name, "this server stores nothing; send the whole conversation as input")
        if self._items and self._items[-1].type == "compaction_trigger":
            field = f"input.{len(self._items) - 1}.type"
            raise RequestError(field, "this server does not compact; ask the model for a summary")
        refuse_unsupported(background=self.background, moderation=self.moderation, n=(self.n or 1) > 1)
        text, toolbox = self.text or _Text(), toolbox_of(self._tools(), self.tool_choice, self.parallel_tool_calls)
        grammar = text.format.grammar("text.format") if text.format else None
        return self.chat_of(model, self._messages(), toolbox, grammar, text.verbosity)

    def base_request(self, model: TextModel) -> Request:
        only_warms = self.prompt_cache_options and self.prompt_cache_options.prewarm
        return self.request(model, self.top_logprobs or 0, 0 if only_warms else self.max_output_tokens)
