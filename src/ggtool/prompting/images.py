"""Reads the images of a request. Each comes inside it: the server opens no address or file that a request names."""

import binascii
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote

from ggtool.errors import RequestError
from ggtool.formats.images import Picture
from ggtool.prompting.messages import Attachment, ChatMessage, MessagePart, Reading
from ggtool.prompting.notices import notice
from ggtool.resolve.text_model import TextModel

NO_ENCODER = "this model reads only text; for images, load it with --vision or --mmproj"
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n=")


class ImageFile(NamedTuple):
    data: bytes
    sha256: bytes


@dataclass(eq=False)
class SentImage:
    """An image in a request's body. The server takes its file, has that decoded, and sets its `reading`."""

    address: str  # a `data:` URL, bare base64 or a link
    reading: Reading = "this server opens no address or file; send the image itself, as base64"

    def take_file(self) -> ImageFile | None:
        """Exchange the address for the file that it holds. If it holds none, `reading` says why."""
        address, self.address = self.address, ""
        start = found.end() if (found := _DATA_URL.match(address)) else 0
        if not start and re.search("^$|[:.]", address[:4096]):
            return None
        try:
            text = unquote(address[start:]).translate(_STANDARD_ALPHABET)
            data = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError as error:
            self.reading = f"the image is not valid base64: {error}"
            return None
        return ImageFile(data, hashlib.sha256(data).digest())


def picture_of(model: TextModel, field: str, reading: Reading) -> Picture:
    """Return an image's picture, or refuse the request."""
    if isinstance(reading, str):
        raise RequestError(field, reading if model.image_reader else NO_ENCODER)
    return reading


def with_pictures(model: TextModel, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Replace each attachment by its picture, or by a placeholder that says why the model cannot read it.

    A user who has just sent such a part gets a refusal instead. Refusing one that a tool gave, or one in the
    history, would fail every later turn too.
    """
    ability = "this model reads only text" + " and images" * bool(model.image_reader)
    newest = messages[-1] if messages[-1].role == "user" and messages[-2:][0].role != "tool" else None

    def read(message: ChatMessage, part: MessagePart) -> MessagePart:
        if not isinstance(part, Attachment):
            return part
        if part.image is None or model.image_reader is None:
            if message is newest:
                raise RequestError(f"{part.field}.type", ability if part.image is None else NO_ENCODER)
            problem = ability
        elif message.role == "system":
            problem = "a system message cannot hold an image"
        elif isinstance(part.image, Picture) or message is newest:
            return picture_of(model, part.field, part.image)
        else:
            problem = part.image
        notice("%s: the model sees a placeholder: %s", part.field, problem)
        return f"[{part.kind} omitted: {problem}]"

    return [replace(message, parts=[read(message, part) for part in message.parts]) for message in messages]
