"""Anthropic's `/v1/messages`: its reply and its events."""

from collections.abc import Iterator

from ggtool.engine.request import Done, Progress
from ggtool.prompting.transcript import Change, Part, Transcript
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.anthropic.request import MessagesBody, signature
from ggtool.server.apis.errors import anthropic_error
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, new_id
from ggtool.text.tools import read_arguments

_STOP_REASONS = {
    "eos": "end_turn",
    "word": "stop_sequence",
    "limit": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _usage(n_read: int, n_cached: int, n_output: int) -> Json:
    cache = {"cache_read_input_tokens": n_cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": n_read, **cache, "output_tokens": n_output}


class MessagesReply(Reply):
    def __init__(self, body: MessagesBody, model: TextModel) -> None:
        prepared, new_parser = body.prepare(model)
        super().__init__(model, body, [prepared])
        self._transcript, self._hides_thought = Transcript(new_parser()), body.hides_thought
        self._header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model.alias}
        self._has_started = False

    def _block(self, part: Part) -> Json:
        if part.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": read_arguments(part.text)}
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        shown, hidden = ("", part.text) if self._hides_thought else (part.text, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(hidden) if part.pieces else ""}

    def _stop(self, done: Done) -> Json:
        is_tool_use = done.reason == "eos" and self._transcript.has_whole_calls
        return {
            "stop_reason": "tool_use" if is_tool_use else _STOP_REASONS[done.reason],
            "stop_sequence": done.stop_word,
        }

    def _totals(self, done: Done) -> Json:
        timings, details = done.timings, {"thinking_tokens": self._transcript.parser.n_thought_tokens}
        usage = _usage(timings.n_prompt, timings.n_cached, timings.n_predicted)
        return {"usage": usage | {"output_tokens_details": details}, "timings": timings.report()}

    def ping(self) -> Json | None:
        """Send a ping event, but none before `message_start`, which waits for a slot."""
        return {"type": "ping"} if self._has_started else None

    def whole(self) -> Json:
        (done,) = self.dones
        content = list(map(self._block, self._transcript.parts))
        return self._header | {"content": content} | self._stop(done) | self._totals(done)

    def _events(self, change: Change) -> Iterator[Json]:
        action, part, text = change
        delta = {"type": "content_block_delta", "index": part.index}
        if action == "open":
            yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}
        elif action == "close":
            if part.kind == "thought":
                yield delta | {"delta": {"type": "signature_delta", "signature": self._block(part)["signature"]}}
            yield {"type": "content_block_stop", "index": part.index}
        elif part.kind != "thought" or not self._hides_thought:
            kind, key = _DELTAS[part.kind]
            yield delta | {"delta": {"type": kind, key: text}}

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            if not self._has_started:
                self._has_started, usage = True, _usage(event.total - event.cached, event.cached, 0)
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
                yield {"type": "message_start", "message": self._header | empty}
            return
        for change in self._transcript.take(event):
            yield from self._events(change)
        if isinstance(event, Done):
            yield {"type": "message_delta", "delta": self._stop(event)} | self._totals(event)
            yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Json:
        return anthropic_error(error)
