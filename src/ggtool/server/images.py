"""The images of a request. Each comes inside it: the server opens no address or file that a request names."""

import binascii
import re
from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote

from ggtool.chat.turn import notice
from ggtool.errors import RequestError
from ggtool.formats.images import Picture
from ggtool.resolve.text_model import TextModel
from ggtool.text.history import TEXTS, Message
from ggtool.text.image_marks import mark

NO_ENCODER = "this model reads only text; for images, start the server with --vision or --mmproj"
# A part's field, type and address, between the line ends that join parts. A lone surrogate is in no valid input.
_CARRIED = re.compile("(\n?)\udffb([^\udffb]*)\udffb([^\udffb]*)\udffb([^\udffb]*)\udffb(\n?)")
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n=")


def carried(field: str, kind: str, address: str | None) -> str:
    """Stands in a message for a part that is not text. Only an image has an address."""
    return f"\udffb{field}\udffb{kind}\udffb{'' if address is None else f' {address}'}\udffb"


def _file_at(field: str, address: str) -> bytes:
    """A `data:` URL, or bare base64."""
    start = found.end() if (found := _DATA_URL.match(address)) else 0
    if not start and re.search("^$|[:.]", address[:4096]):
        raise RequestError(field, "this server opens no address or file; send the image itself, as base64")
    try:
        text = unquote(address[start:]).translate(_STANDARD_ALPHABET)
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(field, f"the image is not valid base64: {error}") from None


def read_images(model: TextModel, addresses: Mapping[str, str]) -> list[Picture]:
    """Each address is by its field."""
    if not addresses:
        return []
    if model.image_reader is None:
        raise RequestError(next(iter(addresses)), NO_ENCODER)
    return list(model.image_reader.read({field: _file_at(field, each) for field, each in addresses.items()}).values())


def with_marks(model: TextModel, messages: list[Message]) -> tuple[list[Message], list[Picture]]:
    """Each carried part becomes an image's mark, or else a placeholder."""
    addresses, reads_images = dict[str, str](), model.image_reader is not None

    def replacement(role: str, found: re.Match[str]) -> str:
        before, field, kind, address, after = found.groups()
        if not (address and reads_images):
            notice(f"{field} is not text, so the model sees a placeholder")
            return f"{before}[{kind} omitted: this model reads only text{' and images' * reads_images}]{after}"
        if role == "system":
            raise RequestError(field, "a system message cannot hold an image; put it in a user's")
        addresses[field] = address[1:]
        return mark(len(addresses) - 1)

    for message in messages:
        for key in (key for key in TEXTS if "\udffb" in message.get(key, "")):
            message[key] = _CARRIED.sub(partial(replacement, message["role"]), message[key])
    return messages, read_images(model, addresses)
