"""JSON documents, checked against a type."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ggtool.errors import GgtoolError
from ggtool.formats.sniff import first_bytes

T = TypeVar("T")


def parse_json(data: bytes, origin: Path, kind: type[T]) -> T:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise GgtoolError(f"{origin}: broken JSON: {error}") from None
    return check_json(document, origin, kind)


def check_json(document: object, origin: Path, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the document"
        raise GgtoolError(f"{origin}: {where}: {first['msg']}") from None


def read_json(path: Path, kind: type[T]) -> T:
    first_bytes(path)
    return parse_json(path.read_bytes(), path, kind)
