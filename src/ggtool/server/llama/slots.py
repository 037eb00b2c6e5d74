"""`/slots`: what each slot is doing, and saving, restoring or erasing one."""

import asyncio
import os
import re
from functools import partial
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ggtool import system
from ggtool.engine.status import SlotStatus, Status
from ggtool.errors import GgtoolError, RequestError
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import Body
from ggtool.server.isolation.intake import prepared
from ggtool.server.llama.completion import generation_settings
from ggtool.server.state import loaded_model
from ggtool.server.wire import Json, JsonResponse

# Nothing that any system reads as a separator, a drive or a parent folder.
_FILE_NAME = re.compile(r'(?![. ])[^\x00-\x1f\x7f/\\:*?"<>|]+(?<![. ])')
_MAX_NAME_BYTES = 200  # of 255, which leaves room for a temporary name


class _FileBody(Body):
    filename: str

    def name(self, model: TextModel) -> str:
        return self.filename[: 2 * _MAX_NAME_BYTES]


def _describe(model: LoadedModel, slot: SlotStatus) -> Json:
    request = slot.request
    sampling, max_tokens = (request.sampling, request.max_tokens) if request else (model.sampling, model.max_tokens)
    return {
        "id": slot.id,
        "n_ctx": model.engine.capacity.n_positions,
        "speculative": model.engine.max_draft > 0,
        "is_processing": slot.is_processing,
        "id_task": slot.task_id,
        "params": generation_settings(sampling, max_tokens, model.tokenizer.end_ids),
        "next_token": [{"has_next_token": slot.is_processing, "n_decoded": slot.n_decoded, "n_remain": slot.n_remain}],
        "n_positions": slot.n_positions,
        "n_fast_positions": slot.n_fast_positions,
    }


def describe_slots(model: LoadedModel, status: Status) -> list[Json]:
    return [_describe(model, slot) for slot in status.slots]


def slots_response(http: Request, settings: Settings, described: list[Json]) -> Response:
    if not settings.slots:
        raise HTTPException(501, "the server was started with --no-slots")
    if http.query_params.get("fail_on_no_slot", "0") != "0" and all(slot["is_processing"] for slot in described):
        raise HTTPException(503, "every slot is busy")
    return JsonResponse(described)


def slots(http: Request) -> Response:
    """On a thread, as a request may have many biases."""
    model = loaded_model(http)
    return slots_response(http, model.settings, describe_slots(model, model.engine.status()))


def _path_in(folder: Path, name: str) -> Path:
    if not _FILE_NAME.fullmatch(name) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise RequestError("filename", f"it must be a plain file name of at most {_MAX_NAME_BYTES} bytes")
    if (path := folder / name).is_symlink() or (path.exists() and not path.is_file()):
        raise RequestError("filename", "it names a link, a folder or a device")
    return path


async def act_on_slot(http: Request) -> Response:
    model, action = loaded_model(http), http.query_params.get("action")
    engine = model.engine
    if not re.fullmatch(r"[0-9]{1,9}", http.path_params["slot"]):
        raise RequestError("id_slot", "it must be a slot's number")
    slot = int(http.path_params["slot"])
    if action == "erase":
        n_erased = await asyncio.wrap_future(engine.call(partial(engine.erase_slot, slot)))
        return JsonResponse({"id_slot": slot, "n_erased": n_erased})
    if action not in ("save", "restore"):
        raise RequestError("action", "it must be save, restore or erase")
    if not model.settings.slot_save_path:
        raise HTTPException(501, f"to {action} a slot, start the server with --slot-save-path")
    name = await prepared(http, _FileBody, _FileBody.name)
    path = _path_in(system.expand_home(model.settings.slot_save_path), name)
    act, keys = (
        (engine.save_slot, ("n_saved", "n_written"))
        if action == "save"
        else (engine.restore_slot, ("n_restored", "n_read"))
    )
    try:
        counts = await asyncio.wrap_future(engine.call(partial(act, slot, path)))
    except OSError as error:
        raise GgtoolError(f"{path}: {error.strerror}") from None
    return JsonResponse({"id_slot": slot, "filename": name} | dict(zip(keys, counts, strict=True)))
