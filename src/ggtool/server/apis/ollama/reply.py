"""The reply of Ollama's `/api/chat` and `/api/generate`."""

import time
from collections.abc import Iterator, Sequence

from ggtool.engine.request import Done, Progress, Token
from ggtool.prompting.transcript import Part, Transcript, was_cut
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.errors import ollama_error
from ggtool.server.apis.ollama.lines import ending, line
from ggtool.server.apis.ollama.request import OllamaBody
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, logprob_entry
from ggtool.text.image_marks import IMAGE_ROW
from ggtool.text.tools import read_arguments


class OllamaReply(Reply):
    # The server sets these two, by `perf_counter`, since a reply may be made in a worker.
    arrived_at: float
    loaded_at: float

    def __init__(self, body: OllamaBody, model: TextModel) -> None:
        prepared, new_parser = body.prepare_reply(model)
        super().__init__(model, body, [prepared])
        self.idle_seconds = body.idle_seconds
        self._name, self._is_chat, self._wants_logprobs = body.model or model.alias, body.is_chat, body.logprobs
        self._transcript = Transcript(new_parser()) if new_parser else None
        self._context: list[int] | None = None
        if new_parser and not body.is_chat:
            self._context = [token for token in prepared.request.prompt if token != IMAGE_ROW]
        self._texts, self._thoughts, self._calls = list[str](), list[str](), list[Json]()  # that are not sent yet
        self._n_calls = 0

    def _add_call(self, part: Part) -> None:
        function = {"index": self._n_calls, "name": part.name, "arguments": read_arguments(part.text)}
        self._calls.append({"id": f"call_{part.id}", "function": function})
        self._n_calls += 1

    def _gather(self, event: Token | Done) -> None:
        """Note what an event adds. A call goes out whole, so one that a limit has cut is left out."""
        if isinstance(event, Token) and self._context is not None:
            self._context.append(event.id)
        if self._transcript is None:
            self._texts += [event.text] if isinstance(event, Token) else []
            return
        for action, part, text in self._transcript.take(event):
            if part.kind != "call":
                (self._texts if part.kind == "text" else self._thoughts).append(text)
            elif action == "close" and part.is_complete:
                self._add_call(part)

    def _gathered(self, tokens: Sequence[Token] = ()) -> Json:
        message = line(self._name, self._is_chat, "".join(self._texts), "".join(self._thoughts), self._calls)
        self._texts, self._thoughts, self._calls = [], [], []
        return message | ({"logprobs": list(map(logprob_entry, tokens))} if tokens and self._wants_logprobs else {})

    def _totals(self) -> Json:
        timings = self.timings
        seconds = {
            "total_duration": time.perf_counter() - self.arrived_at,
            "load_duration": self.loaded_at - self.arrived_at,
            "prompt_eval_duration": timings.prompt_seconds,
            "eval_duration": timings.predicted_seconds,
        }
        return (
            ending("length" if was_cut(self.dones[0]) else "stop")
            | ({} if self._context is None else {"context": self._context})
            | {"prompt_eval_count": timings.n_cached + timings.n_prompt, "eval_count": timings.n_predicted}
            | {name: round(1e9 * value) for name, value in seconds.items()}
        )

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            return
        self._gather(event)
        if not self.is_stream:
            return
        tokens = [event] if isinstance(event, Token) and self._wants_logprobs else []
        if tokens or self._calls or any(self._texts + self._thoughts):
            yield self._gathered(tokens)
        if isinstance(event, Done):  # on a line of its own, since some clients read no text from the last
            yield self._gathered() | self._totals()

    def whole(self) -> Json:
        return self._gathered(self.tokens[0]) | self._totals()

    def ping(self) -> Json:
        return line(self._name, self._is_chat)

    def failure(self, error: Exception) -> Json:
        return ollama_error(error)
