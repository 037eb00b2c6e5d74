"""A request's images: their ids in its prompt, and encoding each between rounds, just before it is read."""

import hashlib
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from ggtool.engine.request import Request
from ggtool.engine.settings import KEPT_ROWS_BYTES
from ggtool.engine.slot import Slot
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.images import Picture
from ggtool.models.image_encoder import Floats, ImageEncoder
from ggtool.models.image_rows import FIRST_IMAGE_ID, PlacedImage
from ggtool.text.image_marks import IMAGE_ROW

_Key = tuple[str, int]  # an image's owner, since a quick reply would show that another had sent it, and its first id
_TURN_SECONDS = 0.05  # of encoding, between two rounds of the other slots
_DECODE_WAIT_SECONDS = 0.001
_DECODER = futures.ThreadPoolExecutor(1, "decode")


class DecodingError(GgtoolError):
    """A picture that came without its pixels could not be decoded again, which fails only its requests."""


def place_images(request: Request) -> list[PlacedImage]:
    """Find each image's place, which is the next run of IMAGE_ROW in the prompt."""
    placed, prompt, stop = [], list(request.prompt), 0
    n_rows = sum(picture.n_rows for picture in request.images)
    if prompt.count(IMAGE_ROW) != n_rows:
        raise RequestError("prompt", f"it has places for {prompt.count(IMAGE_ROW)} rows of images, not for {n_rows}")
    for picture in request.images:
        placed.append(image := PlacedImage(prompt.index(IMAGE_ROW, stop), picture.grid))
        if prompt[image.start : (stop := image.stop)].count(IMAGE_ROW) != picture.n_rows:
            raise RequestError("prompt", "an image's rows do not lie together")
    return placed


class Images:
    """Encodes images, and keeps the rows of the latest. `identified` may be used from any thread."""

    def __init__(self, encoder: ImageEncoder, prefill_rows: int) -> None:
        """Hash the encoder as the model loads: later, its path may name another file."""
        self._encoder, self._prefill_rows = encoder, prefill_rows
        self.n_encoded = 0
        # A hash of everything but the pixels that decides a row's bits.
        self._digest = hashlib.sha256(encoder.arithmetic.encode())
        self._digest.update(encoder.position_table.data)
        for chunk in (chunk for tensor in encoder.file.tensors.values() for chunk in tensor.chunks()):
            self._digest.update(chunk)
        self._kept: dict[_Key, Floats] = {}  # least recently used first
        self._encoding: tuple[_Key, Generator[bool | None, None, Floats]] | None = None
        # For a picture that comes without its pixels. A server puts a worker process here.
        self.decode: Callable[[Picture], futures.Future[Any]] = lambda picture: _DECODER.submit(picture.pixels)

    def identified(self, request: Request, placed: Sequence[PlacedImage]) -> Request:
        """Return the request with ids for the rows of its images."""
        prompt = list(request.prompt)
        for picture, image in zip(request.images, placed, strict=True):
            digest = self._digest.copy()
            digest.update(picture.digest)
            first = FIRST_IMAGE_ID + int.from_bytes(digest.digest()) % FIRST_IMAGE_ID
            prompt[image.start : image.stop] = range(first, first + picture.n_rows)
        return replace(request, prompt=prompt)

    def _next_missing(self, slot: Slot) -> tuple[_Key, Picture] | None:
        """Give the slot's next pass the rows that are at hand, and return the first image that it still lacks."""
        job, position = slot.running, len(slot.consumed)
        for picture, image in zip(job.request.images, job.images, strict=True):
            if image.stop <= position:
                image.rows = None
            elif image.rows is None and image.start < position + self._prefill_rows:
                if (key := (job.request.owner, job.tokens[image.start])) not in self._kept:
                    return key, picture
                image.rows = self._kept[key] = self._kept.pop(key)
        return None

    def _steps(self, picture: Picture) -> Generator[bool | None, None, Floats]:
        """Encode a picture in short steps. True is yielded while another thread or process decodes it."""
        if picture.decoded is None:
            decoding = self.decode(picture)
            try:
                while not futures.wait([decoding], _DECODE_WAIT_SECONDS).done:
                    yield True
            finally:
                decoding.cancel()  # if its requests have left
            if error := decoding.exception():
                raise DecodingError(f"an image could not be decoded: {error}")
            picture = replace(picture, decoded=decoding.result())
        return (yield from self._encoder.encode(picture))

    def _encode_for_a_turn(self, missing: dict[Slot, tuple[_Key, Picture]]) -> None:
        if self._encoding is None or self._encoding[0] not in dict(missing.values()):
            key, picture = next(iter(missing.values()))
            self._encoding = key, self._steps(picture)
        (key, steps), self._encoding = self._encoding, None
        deadline = time.perf_counter() + _TURN_SECONDS
        try:
            while not next(steps) and time.perf_counter() < deadline:
                pass
            self._encoding = key, steps
        except DecodingError as error:
            for slot in (slot for slot in missing if missing[slot][0] == key):
                slot.running.fail(error)
        except StopIteration as end:
            while self._kept and sum(rows.nbytes for rows in (end.value, *self._kept.values())) > KEPT_ROWS_BYTES:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = end.value
            self.n_encoded += 1

    def ready(self, slots: Sequence[Slot]) -> list[Slot]:
        """Return the slots that have every row for their next pass. For the others, encoding goes on a little."""
        missing = {slot: wanted for slot in slots if slot.running.images and (wanted := self._next_missing(slot))}
        if missing:
            self._encode_for_a_turn(missing)
        return [slot for slot in slots if slot not in missing]
