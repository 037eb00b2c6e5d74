"""A chat that remembers its turns."""

import base64
import mimetypes
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field

from ggtool import system
from ggtool.chat.model import CHAT, CUTS, Json, Model
from ggtool.errors import RequestError


@dataclass
class Reply:
    """The latest reply, as far as it has come."""

    content: str = ""
    reasoning_content: str = ""
    stop_type: str | None = None  # None until it has run to its end
    seed: int | None = None
    timings: Json = field(default_factory=dict)


def image_part(path: str) -> Json:
    """Read an image file as a part of a message. Of one that is too large, it reads only enough to tell."""
    from ggtool.formats.images import MAX_IMAGE_BYTES

    try:
        with system.expand_home(path).open("rb") as file:
            data = base64.b64encode(file.read(MAX_IMAGE_BYTES + 1)).decode()
    except OSError as error:
        raise RequestError(path, error.strerror or "it cannot be read") from None
    kind = mimetypes.guess_type(path)[0] or ""  # whoever decodes the file goes by its bytes
    url = f"data:{kind if kind.startswith('image/') else 'image/png'};base64,{data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _user(text: str, images: list[Json]) -> Json:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


class Conversation:
    def __init__(self, model: Model, system: str = "") -> None:
        self.model, self.system, self.reply = model, system, Reply()
        self.start_from([])

    def start_from(self, messages: list[Json]) -> None:
        """Replace the turns. These are OpenAI's messages, without the system prompt."""
        self.messages = messages
        self._images: list[Json] = []  # for the next message
        n_asked = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        self._asked = messages[:n_asked]  # what the latest reply was to answer, even if it failed

    def with_system(self, messages: list[Json]) -> list[Json]:
        return [{"role": "system", "content": self.system}, *messages] if self.system else messages

    def attach(self, name: str, image: Json) -> int:
        """Add an `image_part` to the next message, and return the tokens that it takes."""
        try:
            n_tokens = self.model.count_tokens([_user("a", [image])]) - self.model.count_tokens([_user("a", [])])
        except RequestError as error:
            raise RequestError(name, error.problem) from None
        self._images.append(image)
        return n_tokens

    @property
    def cut_short(self) -> str | None:
        """Why the latest reply is incomplete."""
        return CUTS.get(self.reply.stop_type or "")

    @property
    def can_retry(self) -> bool:
        return bool(self._asked)

    def say(self, text: str) -> Generator[tuple[str, str], None, None]:
        """Yield each addition to the reply's thought and answer. Both are empty while the model is silent."""
        self._asked = [*self.messages, _user(text, self._images)]
        return self.retry()

    def retry(self) -> Generator[tuple[str, str], None, None]:
        """Ask the latest message again. The turns change only once a reply has begun, so a refusal costs nothing."""
        reply = self.reply = Reply()
        body = {"messages": self.with_system(self._asked), "timings_per_token": True}
        try:
            with closing(self.model.stream(CHAT, body)) as chunks:
                for chunk in chunks:
                    delta = chunk["choices"][0]["delta"] if chunk else {}
                    thought, answer = delta.get("reasoning_content") or "", delta.get("content") or ""
                    reply.reasoning_content += thought
                    reply.content += answer
                    reply.stop_type, reply.seed = chunk.get("stop_type"), chunk.get("seed")
                    reply.timings = chunk.get("timings", reply.timings)
                    yield thought, answer
        finally:
            if reply.content or reply.reasoning_content or reply.stop_type:
                self._remember(reply)

    def _remember(self, reply: Reply) -> None:
        thought = {"reasoning_content": reply.reasoning_content} if reply.reasoning_content else {}
        self.messages = [*self._asked, {"role": "assistant", "content": reply.content, **thought}]
        if isinstance(parts := self._asked[-1]["content"], list):
            self._images = [image for image in self._images if image not in parts]
