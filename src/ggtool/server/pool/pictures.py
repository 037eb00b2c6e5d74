"""Decodes the images of a model's requests in a worker, and remembers what each file held."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ggtool.errors import RequestError
from ggtool.formats.images import ImageReader, Picture
from ggtool.processes.workers import Workers
from ggtool.prompting.images import ImageFile
from ggtool.prompting.messages import Reading

MAX_DECODED_BYTES = 64 << 20  # of pixels that one prompt carries to the engine
_N_REMEMBERED = 1 << 15  # files. A window has room for no more
_FILE, _WORKER = "file", "worker"  # the fields of a refusal for what a file holds, and for a worker's limits


class Pictures:
    """Decodes images, each as a task of its own, so that requests take turns and a costly image fails alone.

    It belongs to the event loop. A client sends every image again with each turn, or after it has given up waiting,
    and only the new ones are decoded.
    """

    def __init__(self, reader: ImageReader, n_positions: int, label: str = "") -> None:
        self.worker = Workers(partial(replace, reader), 1, label)
        self._n_positions = n_positions
        self._known: dict[tuple[str, bytes], Reading] = {}  # with no file or pixels, least recently used first

    async def _ask(self, work: Callable[[ImageReader, str, bytes], Picture], file: ImageFile) -> Picture:
        return await asyncio.wrap_future(self.worker.submit(_WORKER, work, _FILE, file.data))

    def _remember(self, key: tuple[str, bytes], reading: Reading) -> None:
        self._known[key] = reading if isinstance(reading, str) else replace(reading, file=b"", decoded=None)
        if len(self._known) > _N_REMEMBERED:
            del self._known[next(iter(self._known))]

    async def _read(self, file: ImageFile, owner: str, may_fit: bool) -> Reading:
        try:
            if (reading := self._known.pop(key := (owner, file.sha256), None)) is None:
                if not may_fit:
                    return await self._ask(ImageReader.measure, file)
                reading = await self._ask(ImageReader.read, file)
        except RequestError as error:
            if error.field == _WORKER:  # there may be more memory next time
                return error.problem
            reading = error.problem
        self._remember(key, reading)
        return reading

    async def read(self, files: Sequence[ImageFile], owner: str) -> list[Reading]:
        """Read a prompt's files. Those that follow a whole window of images are only measured, for the refusal."""
        found: dict[bytes, Reading] = {}
        n_rows = n_decoded_bytes = 0
        for file in files:
            if file.sha256 not in found:
                reading = await self._read(file, owner, may_fit=n_rows < self._n_positions)
                if isinstance(reading, Picture):
                    n_decoded_bytes += 0 if reading.decoded is None else reading.decoded.nbytes
                    decoded = reading.decoded if n_decoded_bytes <= MAX_DECODED_BYTES else None
                    reading = replace(reading, file=file.data, decoded=decoded)
                found[file.sha256] = reading
            if isinstance(reading := found[file.sha256], Picture):
                n_rows += reading.n_rows
        return [found[file.sha256] for file in files]
