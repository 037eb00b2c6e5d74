"""What a tool's JSON schema says about its parameters. A client wrote it, so any part may have any type."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

Schema = dict[str, Any]
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "null"})
_MAX_VISITS = 256  # references can form a cycle


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _part(schema: Schema, key: str, kind: type) -> Any:
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()


def _visit(schema: object, root: Schema) -> Iterator[Schema | None]:
    """The alternatives that a schema comes to through its references and unions, and None for each step there."""
    pending = [schema]
    while pending:
        node = pending.pop(0)
        node = node if isinstance(node, dict) else {}
        inner = [branch for key in ("anyOf", "oneOf", "allOf") for branch in _part(node, key, list)]
        if (reference := _part(node, "$ref", str)).startswith("#"):
            target = root
            for key in reference.split("/")[1:]:
                target = _part(target, key.replace("~1", "/").replace("~0", "~"), dict)
            inner.append(target)
        is_leaf = not inner or any(key in node for key in ("type", "enum", "const", "properties"))
        pending += [] if is_leaf else inner
        yield node if is_leaf else None


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    steps = list(islice(_visit(schema, root), _MAX_VISITS))
    return [step for step in steps if step is not None] + [{}] * (len(steps) == _MAX_VISITS)


def listed_values(schema: Schema) -> list[Any] | None:
    """Every value that the schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return _part(schema, "enum", list) or ([None] if schema.get("type") == "null" else None)


def _types(schema: Schema) -> frozenset[str]:
    if (values := listed_values(schema)) is not None:
        return frozenset(map(type_name, values))
    names = _part(schema, "type", list) or [schema.get("type")]
    if known := frozenset(name for name in _ALL_TYPES if name in names):
        return known | ({"integer"} if "number" in known else set())
    return frozenset({"object"}) if "properties" in schema else _ALL_TYPES


@dataclass(frozen=True)
class Parameter:
    schema: Schema  # with the definitions that it may refer to
    alternatives: list[Schema]
    is_required: bool = False

    @property
    def types(self) -> frozenset[str]:
        return frozenset().union(*map(_types, self.alternatives))


UNTYPED = Parameter({}, [{}])


def parameters_of(root: Schema | None) -> tuple[dict[str, Parameter], bool]:
    """The parameters by name, and whether there may be others. A union of objects offers those of all its branches."""
    root = root or {}
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    objects = _alternatives(root, root)
    parameters: dict[str, Parameter] = {}
    for branch in objects:
        for name, schema in _part(branch, "properties", dict).items():
            is_required = all(name in _part(other, "required", list) for other in objects)
            own = Parameter(definitions | schema if isinstance(schema, dict) else {}, _alternatives(schema, root))
            both = parameters.get(name)
            whole = definitions | {"anyOf": [both.schema, own.schema]} if both else own.schema
            parameters[name] = Parameter(whole, own.alternatives + (both.alternatives if both else []), is_required)
    is_open = any(
        branch.get("additionalProperties", bool(branch) and "properties" not in branch) is not False
        or "patternProperties" in branch
        for branch in objects
    )
    return parameters, is_open
