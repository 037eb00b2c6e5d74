"""The request of `POST /slots/N`, which saves, restores or erases a slot."""

import os
import re
from pathlib import Path

from ggtool import system
from ggtool.errors import RequestError
from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body
from ggtool.server.errors import StatusError

# Nothing that any system reads as a separator, a drive or a parent folder.
_FILE_NAME = re.compile(r'(?![. ])[^\x00-\x1f\x7f/\\:*?"<>|]+(?<![. ])')
_MAX_NAME_BYTES = 200  # of 255, which leaves room for a temporary name
RESULT_KEYS = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}


class FileBody(Body):
    filename: str

    def name(self, model: TextModel) -> str:
        return self.filename[: 2 * _MAX_NAME_BYTES]


def slot_path(settings: Settings, name: str) -> Path:
    folder = system.expand_home(settings.slot_save_path or "")
    if not _FILE_NAME.fullmatch(name) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise RequestError("filename", f"it must be a plain file name of at most {_MAX_NAME_BYTES} bytes")
    if (path := folder / name).is_symlink() or (path.exists() and not path.is_file()):
        raise RequestError("filename", "it names a link, a folder or a device")
    return path


def slot_action(settings: Settings, slot: str, action: str | None) -> tuple[int, str]:
    if not re.fullmatch(r"[0-9]{1,9}", slot):
        raise RequestError("id_slot", "it must be a slot's number")
    if action not in ("save", "restore", "erase"):
        raise RequestError("action", "it must be save, restore or erase")
    if action != "erase" and not settings.slot_save_path:
        raise StatusError(501, f"to {action} a slot, start the server with --slot-save-path")
    return int(slot), action
