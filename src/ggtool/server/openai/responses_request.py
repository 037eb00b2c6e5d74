"""The request of OpenAI's `/v1/responses`. Nothing is stored, so each one carries the whole conversation."""

from typing import Annotated, Any, Literal

from annotated_types import MinLen
from pydantic import ConfigDict

from ggtool.chat.turn import Chat
from ggtool.engine.request import Request
from ggtool.engine.settings import Count
from ggtool.errors import RequestError
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.server.bodies import Body, Many, TopCount, needed, refuse_unsupported
from ggtool.server.chat_bodies import (
    ChatBody,
    ContentPart,
    OutputFormat,
    Verbosity,
    leave_out_hosted,
    located,
    message_of,
)
from ggtool.server.openai.tools import Definition, ToolChoice, full_name, toolbox_of
from ggtool.server.wire import Json
from ggtool.text.history import Message
from ggtool.text.tools import RAW_INPUT, Tool, past_call

_CLIENT_TOOLS = ("function", "custom")


class _Item(Body):
    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
        ]
        | None
    ) = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[ContentPart] | None = None
    summary: Many[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | Many[ContentPart] | None = None

    def for_template(self, field: str) -> Message:
        if self.type in ("function_call_output", "custom_tool_call_output"):
            output = located(f"{field}.output", needed(self.output, f"{field}.output"))
            return message_of("tool", output, tool_call_id=self.call_id)
        if self.type in ("function_call", "custom_tool_call"):
            name = full_name(self.namespace, needed(self.name, f"{field}.name"))
            arguments = self.arguments or "" if self.type == "function_call" else {RAW_INPUT: self.input or ""}
            return message_of("assistant", "", tool_calls=[past_call(name, arguments, self.call_id)])
        if self.type == "reasoning":
            thought = message_of("assistant", located(f"{field}.content", self.content or self.summary))["content"]
            return message_of("assistant", "", reasoning_content=thought)
        content = located(f"{field}.content", needed(self.content, f"{field}.content"))
        return message_of(needed(self.role, f"{field}.role"), content)


def _joined(first: Message, second: Message) -> Message:
    """The items of one assistant turn make one message."""
    joined = first | second
    for key in ("content", "reasoning_content"):
        if first.get(key):
            joined[key] = "\n\n".join(filter(None, [first[key], second.get(key)]))
    if "tool_calls" in first:
        joined["tool_calls"] = first["tool_calls"] + second.get("tool_calls", [])
    return joined


class _Tool(Definition):
    model_config = ConfigDict(extra="allow")  # the reply repeats it
    type: str
    tools: "Many[_Tool] | None" = None


class _Format(OutputFormat):
    model_config = ConfigDict(extra="allow")


class _Text(Body):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(Body):
    prewarm: bool | None = None


class ResponsesBody(ChatBody):
    input: str | Annotated[Many[_Item], MinLen(1)] | None = None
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

    def namespaced(self) -> dict[str, Json]:
        """For each tool in a namespace, the name that the model uses, and how a call item spells it."""
        return {
            full_name(group.name, tool.name or ""): {"namespace": group.name, "name": tool.name}
            for group in self.tools or ()
            for tool in group.tools or ()
        }

    def _tools(self) -> list[Tool]:
        tools, hosted = [], []
        for index, given in enumerate(self.tools or ()):
            field = f"tools.{index}"
            members = {field: given}
            if given.type == "namespace":
                members = {f"{field}.tools.{i}": tool for i, tool in enumerate(needed(given.tools, f"{field}.tools"))}
            prefix = full_name(given.name, "") if given.type == "namespace" else ""
            tools += [tool.tool(tool.type, at, prefix) for at, tool in members.items() if tool.type in _CLIENT_TOOLS]
            hosted += [at for at, tool in members.items() if tool.type not in _CLIENT_TOOLS]
        leave_out_hosted(hosted, len(tools))
        return tools

    def _messages(self) -> list[Message]:
        messages = [message_of("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, message_of("user", self.input)]
        for index, item in enumerate(needed(self.input, "input")):
            message = item.for_template(f"input.{index}")
            if messages and message["role"] == messages[-1]["role"] == "assistant":
                message = _joined(messages.pop(), message)
            messages.append(message)
        return messages

    def chat(self, model: LoadedModel) -> Chat:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise RequestError(name, "this server stores nothing; send the whole conversation as input")
        refuse_unsupported(background=self.background, moderation=self.moderation)
        text, toolbox = self.text or _Text(), toolbox_of(self._tools(), self.tool_choice, self.parallel_tool_calls)
        grammar = text.format.grammar("text.format") if text.format else None
        return self.chat_of(model, self._messages(), toolbox, grammar, text.verbosity)

    def base_request(self, model: LoadedModel) -> Request:
        only_warms = self.prompt_cache_options and self.prompt_cache_options.prewarm
        return self.request(model, [], self.top_logprobs or 0, 0 if only_warms else self.max_output_tokens)
