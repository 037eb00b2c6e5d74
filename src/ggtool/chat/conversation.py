"""A chat that remembers its turns."""

from collections.abc import Generator
from dataclasses import replace

from ggtool import system
from ggtool.engine.request import Done, Request, Token
from ggtool.engine.status import SlotStatus
from ggtool.errors import RequestError
from ggtool.formats.images import MAX_IMAGE_BYTES, Picture
from ggtool.prompting.chat import Chat, prepare_chat
from ggtool.prompting.messages import ChatMessage
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.text.answer_parser import Piece

CUTS = {"limit": "the reply was cut at the limit of -n", "context": "the reply was cut, since the context is full"}
NO_ENCODER = "for images, start the chat with --vision or --mmproj FILE"


def image_file(path: str) -> bytes:
    """Read an image file, or of one that is too large only enough to tell."""
    try:
        with system.expand_home(path).open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise RequestError(path, error.strerror or "it cannot be read") from None


class Conversation:
    def __init__(self, model: LoadedModel, system: str = "") -> None:
        self.system = system
        self.messages: list[ChatMessage] = []
        self.status: SlotStatus | None = None  # of the latest reply
        self.done: Done | None = None  # likewise, if it ran to its end
        self._model = model
        self._pictures: list[Picture] = []  # for the next message

    def clear(self) -> None:
        self.messages, self._pictures = [], []

    def attach(self, name: str, file: bytes) -> int:
        """Add an image to the next message, and return the tokens that it takes."""
        if self._model.image_reader is None:
            raise RequestError(name, NO_ENCODER)
        self._pictures.append(self._model.image_reader.read(name, file))
        return self._pictures[-1].n_rows

    @property
    def cut_short(self) -> str | None:
        """Why the latest reply is incomplete."""
        return CUTS.get(self.done.reason) if self.done else None

    def say(self, text: str) -> Generator[list[Piece], None, None]:
        """Yield the thought and answer that each token releases. A message that is refused is not remembered."""
        model, messages = self._model, [*self.messages, ChatMessage("user", [*self._pictures, text])]
        chat = Chat([ChatMessage("system", [self.system]), *messages] if self.system else messages)
        prepared, new_parser = prepare_chat(model, chat, Request([], model.sampling, model.max_tokens, slot=0))
        request, parser, self.done = prepared.constrained(model.masks), new_parser(), None
        thought = answer = ""
        for event in model.engine.generate(request):
            self.status = model.engine.status().slots[0]
            if isinstance(event, Token):
                pieces = parser.push(event.text)
            else:
                pieces, self.done = parser.finish(event.reason == "eos"), event
                self.status = replace(self.status, timings=event.timings)
            thought += "".join(piece.text for piece in pieces if piece.kind == "thought")
            answer += "".join(piece.text for piece in pieces if piece.kind != "thought")
            self.messages, self._pictures = [*messages, ChatMessage("assistant", [answer], thought)], []
            yield pieces
