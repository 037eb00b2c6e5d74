"""A chat that remembers its turns."""

from collections.abc import Generator
from dataclasses import replace

from ggtool import system
from ggtool.chat.turn import Chat, plan_turn
from ggtool.engine.request import Done, Request, Token
from ggtool.engine.status import SlotStatus
from ggtool.errors import RequestError
from ggtool.formats.images import MAX_IMAGE_BYTES, Picture
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.text.history import Message
from ggtool.text.image_marks import mark
from ggtool.text.reply_parser import Piece

_CUTS = {"limit": "the reply was cut at the limit of -n", "context": "the reply was cut, since the context is full"}
NO_ENCODER = "for images, start the chat with --vision or --mmproj FILE"


def image_file(path: str) -> bytes:
    """Of one that is too large, only enough to tell."""
    try:
        with system.expand_home(path).open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise RequestError(path, error.strerror or "it cannot be read") from None


class Conversation:
    def __init__(self, model: LoadedModel, system: str = "") -> None:
        self.system = system
        self.messages: list[Message] = []
        self.status: SlotStatus | None = None  # of the latest reply
        self.done: Done | None = None  # likewise, if it ran to its end
        self._model = model
        self._pictures: list[Picture] = []
        self._n_sent = 0  # of those. The others go with the next message

    def clear(self) -> None:
        self.messages, self._pictures, self._n_sent = [], [], 0

    def attach(self, name: str, file: bytes) -> int:
        """An image for the next message. Returns the tokens that it takes."""
        if self._model.image_reader is None:
            raise RequestError(name, NO_ENCODER)
        self._pictures.append(self._model.image_reader.read({name: file})[name])
        return self._pictures[-1].n_rows

    @property
    def cut_short(self) -> str | None:
        """Why the latest reply is incomplete."""
        return _CUTS.get(self.done.reason) if self.done else None

    def say(self, text: str) -> Generator[list[Piece], None, None]:
        """The thought and answer that each token releases, if any. A message that is refused is not remembered."""
        marks = "".join(map(mark, range(self._n_sent, len(self._pictures))))
        model, messages = self._model, [*self.messages, {"role": "user", "content": marks + text}]
        instructions = [{"role": "system", "content": self.system}] if self.system else []
        chat = Chat([*instructions, *messages], pictures=self._pictures)
        turn, new_parser = plan_turn(model, chat, Request([], model.sampling, model.max_tokens, slot=0))
        request, parser, self.done = turn.constrained(model.masks), new_parser(), None
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        for event in model.engine.generate(request):
            self.messages, self._n_sent = [*messages, reply], len(self._pictures)
            self.status = model.engine.status().slots[0]
            if isinstance(event, Token):
                pieces = parser.push(event.text)
            else:
                pieces, self.done = parser.finish(event.reason == "eos"), event
                self.status = replace(self.status, timings=event.timings)
            for kind, piece in pieces:
                reply["reasoning_content" if kind == "thought" else "content"] += piece
            yield pieces
