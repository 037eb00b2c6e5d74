"""Turns a request's body into what a route needs, wherever that can hold up no other request."""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from starlette.concurrency import run_in_threadpool

from ggtool.prompting.images import ImageFile
from ggtool.prompting.messages import Reading
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B, parse_body
from ggtool.server.pool.process import ModelProcess

T = TypeVar("T")
SMALL_BYTES = 64 << 10  # a body of this size takes a thread milliseconds, if it has no grammar or image


@dataclass(frozen=True)
class _AwaitingImages:
    """A body that a worker has parsed and set aside, so that it can serve others while the images are decoded."""

    pickled: bytes  # the body, and its image for each of the files. The server never opens it
    files: list[ImageFile]


def _begin(
    model: TextModel, chunks: list[bytes], kind: type[B], work: Callable[[B, TextModel], T]
) -> T | _AwaitingImages:
    # Each copy of the body goes as soon as the next exists.
    chunks[:] = [b"".join(chunks)]
    body = parse_body(chunks.pop(), kind)
    files = {image: file for image in (body.images() if model.image_reader else ()) if (file := image.take_file())}
    if not files:
        return work(body, model)
    distinct = {file.sha256: file for file in files.values()}
    return _AwaitingImages(pickle.dumps((body, list(files))), [distinct[file.sha256] for file in files.values()])


def _finish(model: TextModel, pickled: bytes, readings: Sequence[Reading], work: Callable[[B, TextModel], T]) -> T:
    body, images = pickle.loads(pickled)
    for image, reading in zip(images, readings, strict=True):
        image.reading = reading
    return work(body, model)


async def prepare(
    process: ModelProcess, owner: str, chunks: list[bytes], kind: type[B], work: Callable[[B, TextModel], T]
) -> T:
    """Parse a body and run `work` on it: on a thread if that is sure to be quick, or else in workers.

    It empties `chunks`. `owner` stands for the request's API key.
    """
    model, workers, n_bytes = process.text, process.workers, sum(map(len, chunks))
    try:
        if n_bytes <= SMALL_BYTES and not (body := parse_body(b"".join(chunks), kind)).is_costly(model):
            return await run_in_threadpool(work, body, model)
        begun = await asyncio.wrap_future(workers.submit("body", _begin, chunks.copy(), kind, work, n_bytes=n_bytes))
    finally:
        chunks.clear()
    if not isinstance(begun, _AwaitingImages):
        return cast(T, begun)
    assert process.pictures
    readings = await process.pictures.read(begun.files, owner)
    return await asyncio.wrap_future(workers.submit("body", _finish, begun.pickled, readings, work, n_bytes=n_bytes))
