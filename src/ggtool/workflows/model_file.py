"""From the `model` setting to a GGUF file, converting a Hugging Face model once."""

import hashlib
import logging
import os
import re
from pathlib import Path

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats import hub
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.recipe.schema import Settings

log = logging.getLogger(__name__)


def _cached_conversion(source: str, identity: str, type_name: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", Path(source).name)
    folder = system.cache_folder() / "models" / hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]
    path = folder / f"{name}-{type_name}.gguf"
    if not path.exists():
        from ggtool.weights.quantize import quantize

        log.info("converting %s to %s, once", source, path)
        folder.mkdir(parents=True, exist_ok=True)
        quantize(source, type_name, path)
    return path


def open_model_file(settings: Settings, header_only: bool = False) -> Gguf:
    source = settings.model
    if source is None:
        raise GgtoolError("no model is named: pass -m FILE, or try --recipe demo")
    return _open(source, settings, header_only)


def open_draft_file(settings: Settings, header_only: bool = False) -> Gguf | None:
    return _open(settings.model_draft, settings, header_only) if settings.model_draft else None


def _open(source: str, settings: Settings, header_only: bool) -> Gguf:
    if source.startswith(hub.PREFIX):
        return read_gguf(_cached_conversion(source, source, settings.convert_type))
    path = hub.local_path(source)
    if (path / "config.json").is_file():
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in path.iterdir() if file.is_file()]
        path = _cached_conversion(str(path.resolve()), repr((path.resolve(), sorted(files))), settings.convert_type)
    return read_gguf(path, header_only)
