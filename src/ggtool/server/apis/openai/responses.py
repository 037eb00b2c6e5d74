"""OpenAI's `/v1/responses`: its reply and its events."""

import time
from collections import defaultdict
from collections.abc import Iterator

from ggtool.engine.request import ContextExceededError, Done, Progress, Token
from ggtool.prompting.transcript import Change, Part, Transcript, was_cut
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.errors import StreamedRefusal, describe
from ggtool.server.apis.openai.responses_request import ResponsesBody
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, Late, encoded, logprob_entry, new_id, prompt_progress
from ggtool.text.tools import read_arguments

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "text", "tool_choice", "tools"}
_DEFAULTS: Json = {"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
# For each type of item: its id's prefix, the name of its events, and the field that they fill.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


def _item_type(part: Part) -> str:
    call = "custom_tool_call" if part.is_custom else "function_call"
    return {"thought": "reasoning", "text": "message", "call": call}[part.kind]


def _item_text(part: Part) -> str:
    return part.raw_input if part.is_custom else part.text


def _header(model: TextModel) -> Json:
    identity = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model.alias}
    return identity | {"store": False, "output": [], "error": None, "incomplete_details": None} | _DEFAULTS


def _too_long_for_a_stream(error: ContextExceededError, model: TextModel) -> StreamedRefusal:
    """Make the failed stream that OpenAI sends. Codex compacts its history only on that."""
    response = _header(model)
    failure = {"status": "failed", "error": {"code": "context_length_exceeded", "message": str(error)}}
    states = {"response.created": response | {"status": "in_progress"}, "response.failed": response | failure}
    events = [{"type": name, "sequence_number": at, "response": states[name]} for at, name in enumerate(states)]
    return StreamedRefusal(error, events)


class ResponsesReply(Reply):
    def __init__(self, body: ResponsesBody, model: TextModel) -> None:
        try:
            prepared, new_parser = body.prepare(model)
        except ContextExceededError as error:
            raise _too_long_for_a_stream(error, model) if body.stream else error from None
        super().__init__(model, body, [prepared])
        self._transcript = Transcript(new_parser())
        self._spellings, self._wants_logprobs = body.spellings(), body.wants_logprobs
        self._n_events = 0
        self._items: list[Json] = []  # those that have closed
        self._n_input_sent = 0  # characters of the open custom call
        self._unsent_logprobs: list[Late] = []  # of tokens whose text is still held back
        self._logprobs: defaultdict[int, list[Late]] = defaultdict(list)  # by part
        echoed = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        sampling = {"temperature": prepared.request.sampling.temperature, "top_p": prepared.request.sampling.top_p}
        self._header = _header(model) | sampling | {name: encoded(value) for name, value in echoed.items()}

    def _is_search(self, part: Part) -> bool:
        return "type" in self._spellings.get(part.name, ())

    def _content(self, part: Part) -> Json:
        if part.kind == "thought":
            return {"type": "reasoning_text", "text": part.text}
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": [*self._logprobs[part.index]]}

    def _item(self, part: Part, status: str) -> Json:
        kind = _item_type(part)
        prefix, _, key = _ITEMS[kind]
        item: Json = {"id": prefix + part.id, "type": kind, "status": status}
        if part.kind == "call":
            name = self._spellings.get(part.name, {"name": part.name})
            given = read_arguments(part.text) if self._is_search(part) else _item_text(part)
            return item | {"call_id": f"call_{part.id}", **name, key: given}
        content = [self._content(part)] if part.pieces else []
        own: Json = {"role": "assistant"} if part.kind == "text" else {"summary": []}
        return item | {"content": content} | own

    def _response(self, status: str) -> Json:
        return self._header | {"status": status, "output": [*self._items]}

    def _finished(self, done: Done) -> Json:
        timings = done.timings
        n_input = timings.n_cached + timings.n_prompt
        usage = {
            "input_tokens": n_input,
            "input_tokens_details": {"cached_tokens": timings.n_cached, "cache_write_tokens": 0},
            "output_tokens": timings.n_predicted,
            "output_tokens_details": {"reasoning_tokens": self._transcript.parser.n_thought_tokens},
            "total_tokens": n_input + timings.n_predicted,
        }
        if was_cut(done):
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        return response | {"usage": usage, "timings": timings.report()}

    def _event(self, name: str, **fields: object) -> Json:
        self._n_events += 1
        return {"type": f"response.{name}", "sequence_number": self._n_events - 1, **fields}

    def _events(self, change: Change) -> Iterator[Json]:
        action, part, text = change
        prefix, name, key = _ITEMS[_item_type(part)]
        has_content = part.kind != "call"
        place = {"item_id": prefix + part.id, "output_index": part.index} | (
            {"content_index": 0} if has_content else {}
        )
        if action == "open":
            self._n_input_sent = 0
            yield self._event("output_item.added", output_index=part.index, item=self._item(part, "in_progress"))
            if has_content:
                yield self._event("content_part.added", **place, part=self._content(part))
        elif action == "grow":
            if part.is_custom and self.is_stream:
                text = part.raw_input[self._n_input_sent :]
                self._n_input_sent += len(text)
            if part.kind == "text":
                self._logprobs[part.index] += self._unsent_logprobs
                place["logprobs"] = self._unsent_logprobs
            self._unsent_logprobs = []
            if text and not self._is_search(part):
                yield self._event(f"{name}.delta", **place, delta=text)
        else:
            logprobs = {"logprobs": self._logprobs[part.index]} if part.kind == "text" else {}
            if not self._is_search(part):
                yield self._event(f"{name}.done", **place, **logprobs, **{key: _item_text(part)})
            if has_content:
                yield self._event("content_part.done", **place, part=self._content(part))
            self._items.append(self._item(part, "completed" if part.is_complete else "incomplete"))
            yield self._event("output_item.done", output_index=part.index, item=self._items[-1])

    def start(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._event("in_progress", response=self._response("in_progress"), **prompt_progress(event))
            return
        if isinstance(event, Token) and self._wants_logprobs and not self._transcript.parser.is_thinking:
            self._unsent_logprobs.append(logprob_entry(event))
        for change in self._transcript.take(event):
            yield from self._events(change)
        if isinstance(event, Done):
            response = self._finished(event)
            yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        return self._finished(self.dones[0])

    def failure(self, error: Exception) -> Json:
        body = describe(error)
        problem = {"code": "invalid_prompt" if body["code"] == 400 else "server_error", "message": body["message"]}
        return self._event("failed", response=self._response("failed") | {"error": problem})
