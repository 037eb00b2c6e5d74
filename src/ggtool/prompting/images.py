"""The images of a request. Each comes inside it: the server opens no address or file that a request names."""

import binascii
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

from ggtool.errors import RequestError
from ggtool.formats.images import Picture
from ggtool.prompting.messages import Attachment, ChatMessage, MessagePart
from ggtool.prompting.notices import notice
from ggtool.resolve.text_model import TextModel

NO_ENCODER = "this model reads only text; for images, start the server with --vision or --mmproj"
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n=")


def _file_at(field: str, address: str) -> bytes:
    """Decode a `data:` URL, or bare base64."""
    start = found.end() if (found := _DATA_URL.match(address)) else 0
    if not start and re.search("^$|[:.]", address[:4096]):
        raise RequestError(field, "this server opens no address or file; send the image itself, as base64")
    try:
        text = unquote(address[start:]).translate(_STANDARD_ALPHABET)
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(field, f"the image is not valid base64: {error}") from None


def read_images(model: TextModel, addresses: Mapping[str, str]) -> list[Picture]:
    """Read each image, whose address is given by its field."""
    if not addresses:
        return []
    if model.image_reader is None:
        raise RequestError(next(iter(addresses)), NO_ENCODER)
    return list(model.image_reader.read({field: _file_at(field, each) for field, each in addresses.items()}).values())


def with_pictures(model: TextModel, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Replace each attachment by its picture, or by a placeholder if the model cannot read it.

    A user who has just sent such a part gets a refusal instead. Refusing one that a tool gave, or one in the
    history, would fail every later turn too.
    """
    reads_images, addresses = model.image_reader is not None, dict[str, str]()
    ability = "this model reads only text" + " and images" * reads_images
    newest = messages[-1] if messages[-1].role == "user" and messages[-2:][0].role != "tool" else None
    for message in messages:
        for part in (part for part in message.parts if isinstance(part, Attachment)):
            if part.address is not None and reads_images:
                if message.role == "system":
                    raise RequestError(part.field, "a system message cannot hold an image; put it in a user's")
                addresses[part.field] = part.address
            elif message is newest:
                raise RequestError(f"{part.field}.type", ability if part.address is None else NO_ENCODER)
            else:
                notice("%s is not text, so the model sees a placeholder", part.field)
    pictures = dict(zip(addresses, read_images(model, addresses), strict=True))

    def read(part: MessagePart) -> MessagePart:
        return pictures.get(part.field, f"[{part.kind} omitted: {ability}]") if isinstance(part, Attachment) else part

    return [replace(message, parts=list(map(read, message.parts))) for message in messages]
