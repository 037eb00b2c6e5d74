"""GGUF metadata. Values stay in their stored bytes, so a rewritten header changes nothing else."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from ggtool.errors import GgtoolError

T = TypeVar("T")


class ValueType(IntEnum):
    U8 = 0
    I8 = 1
    U16 = 2
    I16 = 3
    U32 = 4
    I32 = 5
    F32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    U64 = 10
    I64 = 11
    F64 = 12


STRUCT_CODES = {ValueType(number): code for number, code in enumerate("BbHhIif?..Qqd") if code != "."}
_LENGTH = struct.Struct("<Q")


def encode_string(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def _encode(kind: ValueType, items: Sequence[Any]) -> bytes:
    if kind == ValueType.STRING:
        return b"".join(map(encode_string, items))
    return struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)


def _decode(kind: ValueType, count: int, data: bytes, at: int) -> tuple[list[Any], int]:
    """`count` values from offset `at` of checked bytes, and the offset after them."""
    if kind in STRUCT_CODES:
        layout = f"<{count}{STRUCT_CODES[kind]}"
        return list(struct.unpack_from(layout, data, at)), at + struct.calcsize(layout)
    items: list[Any] = []
    if kind == ValueType.STRING:
        for _ in range(count):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            items.append(data[start:at].decode("utf-8", "replace"))
    else:
        for _ in range(count):
            item_kind, n_items = struct.unpack_from("<IQ", data, at)
            array, at = _decode(ValueType(item_kind), n_items, data, at + 12)
            items.append(array)
    return items, at


@dataclass(frozen=True)
class Value:
    type: ValueType
    data: bytes

    @staticmethod
    def of(kind: ValueType, item: object) -> "Value":
        return Value(kind, _encode(kind, [item]))

    @staticmethod
    def array(kind: ValueType, items: Sequence[object]) -> "Value":
        return Value(ValueType.ARRAY, struct.pack("<IQ", kind, len(items)) + _encode(kind, items))

    @property
    def n_items(self) -> int | None:
        """An array's length, without decoding it."""
        return int(_LENGTH.unpack_from(self.data, 4)[0]) if self.type == ValueType.ARRAY else None

    def decode(self) -> Any:
        return _decode(self.type, 1, self.data, 0)[0][0]

    def encode(self, key: str) -> bytes:
        return encode_string(key) + struct.pack("<I", self.type) + self.data


def u32(number: int) -> Value:
    return Value.of(ValueType.U32, number)


def f32(number: float) -> Value:
    return Value.of(ValueType.F32, number)


def string(text: str) -> Value:
    return Value.of(ValueType.STRING, text)


def boolean(flag: bool) -> Value:
    return Value.of(ValueType.BOOL, flag)


@dataclass(frozen=True)
class Metadata:
    """Typed access to the keys of the file `origin`, with errors that name file and key."""

    origin: str
    values: dict[str, Value]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, problem: str) -> GgtoolError:
        return GgtoolError(f"{self.origin}: {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`. Without a default, a missing key is an error."""
        if key not in self.values:
            if default is None:
                raise self.error(f"metadata key {key} is missing")
            return default
        value = self.values[key].decode()
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"metadata key {key} should be {kind.__name__}, not {type(value).__name__}")
        return value

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if key in self.values else None

    def get_list(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        items = self.get(key, list, default)
        # An array has one element type, so the first speaks for all.
        if items and type(items[0]) is not kind:
            raise self.error(f"metadata key {key} should list {kind.__name__}, not {type(items[0]).__name__}")
        return items
