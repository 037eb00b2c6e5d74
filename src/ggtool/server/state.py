"""What the HTTP thread knows of the process."""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.server.isolation.workers import SHUTTING_DOWN, Workers

MAX_PREPARING = 2  # requests in workers at once: a slow one leaves room for the others


@dataclass
class ServerState:
    settings: Settings
    model: LoadedModel | None = None  # set once it has loaded
    is_stopping: bool = False
    started: int = field(default_factory=lambda: int(time.time()))
    workers: Workers = field(default_factory=Workers)
    preparing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_PREPARING))


def state_of(http: HttpRequest) -> ServerState:
    state: ServerState = http.app.state.server
    return state


def loaded_model(http: HttpRequest) -> LoadedModel:
    state = state_of(http)
    if state.is_stopping or state.model is None:
        raise HTTPException(503, SHUTTING_DOWN if state.is_stopping else "the model is not loaded")
    return state.model
