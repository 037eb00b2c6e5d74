"""A chat that remembers its turns."""

from collections.abc import Generator
from dataclasses import replace

from ggtool.chat.turn import Chat, plan_turn
from ggtool.engine.request import Request, Token
from ggtool.engine.status import SlotStatus
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.text.history import Message
from ggtool.text.reply_parser import Piece


class Conversation:
    def __init__(self, model: LoadedModel) -> None:
        self.messages: list[Message] = []
        self.status: SlotStatus | None = None  # of the latest reply
        self._model = model

    def say(self, text: str) -> Generator[list[Piece], None, None]:
        """The thought and answer that each token releases, if any. A message that is refused is not remembered."""
        model, messages = self._model, [*self.messages, {"role": "user", "content": text}]
        turn, new_parser = plan_turn(model, Chat(messages), Request([], model.sampling, model.max_tokens, slot=0))
        request, parser = turn.constrained(model.masks), new_parser()
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        for event in model.engine.generate(request):
            self.messages = [*messages, reply]
            self.status = model.engine.status().slots[0]
            if isinstance(event, Token):
                pieces = parser.push(event.text)
            else:
                pieces, self.status = parser.finish(event.reason == "eos"), replace(self.status, timings=event.timings)
            for kind, piece in pieces:
                reply["reasoning_content" if kind == "thought" else "content"] += piece
            yield pieces
