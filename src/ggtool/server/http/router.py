"""Finds the model that a request is for: the server's only one, or one of `--models-dir`."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ggtool.processes.workers import Workers
from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import with_files_read
from ggtool.server.apis.bodies import Body, parse_body
from ggtool.server.errors import StatusError
from ggtool.server.http.intake import Intake
from ggtool.server.pool.description import Description, describe_unloaded
from ggtool.server.pool.folder import Folder
from ggtool.server.pool.model import Model, Preview
from ggtool.server.pool.pool import Pool
from ggtool.server.pool.process import MAX_PREPARING
from ggtool.server.pool.protocol import Launch

_SMALL_BYTES = 256 << 10  # a body of this size holds the event loop for 10 ms at worst


class _Address(Body):
    """The fields of a request's body that are read before its model is loaded."""

    model: str | None = None
    stream: Any = None


def _read_address(_: object, chunks: list[bytes]) -> tuple[str | None, bool | None]:
    address = parse_body(b"".join(chunks) or b"{}", _Address)
    return address.model, None if address.stream is None else address.stream is True


class Router:
    """Finds each request's model, and holds the settings and the pool that all routes share."""

    def __init__(self, settings: Settings, given: Collection[str] = (), is_auto: bool = False) -> None:
        """`given` are the keys that the command line gave, which win over every recipe."""
        # A file such as `<(...)` can be read only once, and only by this process.
        self.settings = read = with_files_read(settings)
        flags = {key: value for key, value in vars(read).items() if key in given or value != getattr(settings, key)}
        self.pool, self.workers, self.started = Pool(read), Workers(dict, MAX_PREPARING), int(time.time())
        self._first_launch, self._folder = Launch(read, flags if is_auto else None), Folder(read, flags, is_auto)
        self.intake = Intake()
        self.only_model = None if settings.models_dir else Model("", self._launch)

    def _launch(self) -> Launch:
        """Return what the only model loads with. A wake keeps the recipe that `auto` chose at the start."""
        facts = self.only_model and self.only_model.facts
        return Launch(facts.text.settings) if facts else self._first_launch

    def check_open(self) -> None:
        self.pool.refuse_if_stopping()
        if self.only_model and not self.only_model.facts:
            raise StatusError(503, "the model is not loaded")

    def models(self) -> list[Model]:
        self.check_open()
        return [self.only_model] if self.only_model else self._folder.models()

    async def previews(self) -> dict[str, Preview]:
        return {} if self.only_model else await run_in_threadpool(self._folder.previews)

    async def describe(self, model: Model, preview: Preview | None) -> Description:
        """Describe a model without loading it. A worker reads its header, and again when its file or recipe changes."""
        if model.facts and (model.process or model.is_asleep or not preview):
            return model.facts.description
        if not (preview and preview.settings):
            raise StatusError(503, f"{model.title} cannot be read: {preview.problem if preview else 'it has gone'}")
        if not (model.described and model.described[0] == preview):
            task = self.workers.submit("model", describe_unloaded, preview.settings)
            model.described = preview, await asyncio.wrap_future(task)
        return model.described[1]

    def find(self, name: str | None) -> Model:
        self.check_open()
        return self.only_model or self._folder.find(name)

    async def address(self, chunks: list[bytes]) -> tuple[str | None, bool | None]:
        """Return the model that a body names, and whether it asks for a stream. None is for one that does not say."""
        if (n_bytes := sum(map(len, chunks))) <= _SMALL_BYTES:
            return _read_address(None, chunks)
        return await asyncio.wrap_future(self.workers.submit("body", _read_address, chunks.copy(), n_bytes=n_bytes))

    async def named_by(self, http: Request, chunks: list[bytes]) -> Model:
        name = None if self.only_model else (await self.address(chunks))[0]
        return self.find(name or http.query_params.get("model"))

    def check_may_load(self, http: Request) -> None:
        asked = http.query_params.get("autoload")
        if not (self.only_model or (asked in ("true", "1") if asked else self.settings.models_autoload)):
            raise StatusError(400, "model is not loaded")  # llama-server's words
