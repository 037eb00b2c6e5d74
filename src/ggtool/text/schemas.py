"""Reads the parameters of a tool's JSON schema. A client wrote it, so any part may have any type."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "null"})
_MAX_VISITS = 256  # references can form a cycle
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)  # keywords whose value maps names to schemas
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def part_of(schema: Schema, key: str, kind: type) -> Any:
    """Return a keyword's value, or an empty one if it is absent or of another type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to each schema inside this one, and then to itself. A list is taken as one of schemas."""
    if not isinstance(schema, dict):
        return [rewritten(each, change) for each in schema] if isinstance(schema, list) else schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            node[key] = {name: rewritten(each, change) for name, each in value.items()}
        elif key in _INNER:
            node[key] = rewritten(value, change)
    return change(node)


def every_schema(schema: Any) -> Iterator[Schema]:
    """Yield a schema and all those inside it."""
    pending = [schema]
    for node in pending:  # it grows
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += (inner for key in _BY_NAME for inner in part_of(node, key, dict).values())
            pending += (node[key] for key in _INNER if key in node)


def referred_to(node: Schema, root: Schema) -> Any:
    """Return the part of `root` that a schema's `$ref` names, or None."""
    if not (reference := part_of(node, "$ref", str)).startswith("#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(unquote(key).replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def self_contained(schema: Schema, root: Schema) -> Schema:
    """Return a part of `root`, with a copy of each other part that it refers to."""
    numbers: dict[str, int] = {}
    wanted: list[Any] = [schema]

    def renumber(node: Schema) -> Schema:
        if (target := referred_to(node, root)) is None:
            return node
        if (reference := node["$ref"]) not in numbers:
            numbers[reference] = len(numbers)
            wanted.append(target)
        return node | {"$ref": f"#/$defs/{numbers[reference]}"}

    copies = []
    for part in wanted:  # it grows
        bare = {key: part[key] for key in part if key not in (*_DEFINITIONS, "$id")} if isinstance(part, dict) else part
        copies.append(rewritten(bare, renumber))
    whole: Schema = copies.pop(0)
    return whole | {"$defs": dict(zip(map(str, numbers.values()), copies, strict=True))} if copies else whole


def _visit(schema: object, root: Schema) -> Iterator[Schema | None]:
    """Yield a schema's alternatives, following references and unions. Each step on the way yields None."""
    pending = [schema]
    while pending:
        node = pending.pop(0)
        node = node if isinstance(node, dict) else {}
        inner = [branch for key in ("anyOf", "oneOf", "allOf") for branch in part_of(node, key, list)]
        if part_of(node, "$ref", str).startswith("#"):
            inner.append(referred_to(node, root))
        is_leaf = not inner or any(key in node for key in ("type", "enum", "const", "properties"))
        pending += [] if is_leaf else inner
        yield node if is_leaf else None


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    steps = list(islice(_visit(schema, root), _MAX_VISITS))
    return [step for step in steps if step is not None] + [{}] * (len(steps) == _MAX_VISITS)


def listed_values(schema: Schema) -> list[Any] | None:
    """Return every value that the schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return part_of(schema, "enum", list) or ([None] if schema.get("type") == "null" else None)


def types_of(schema: Schema) -> frozenset[str]:
    if schema.get("nullable") is True:
        return types_of(schema | {"nullable": False}) | {"null"}
    if (values := listed_values(schema)) is not None:
        return frozenset(map(type_name, values))
    names = part_of(schema, "type", list) or [schema.get("type")]
    if known := frozenset(name for name in _ALL_TYPES if name in names):
        return known | ({"integer"} if "number" in known else set())
    return frozenset({"object"}) if "properties" in schema else _ALL_TYPES


@dataclass(frozen=True)
class Parameter:
    schema: Schema  # its references are to the tool's whole schema
    alternatives: list[Schema]
    is_required: bool = False

    @property
    def types(self) -> frozenset[str]:
        return frozenset().union(*map(types_of, self.alternatives))


UNTYPED = Parameter({}, [{}])


def parameters_of(root: Schema | None) -> tuple[dict[str, Parameter], bool]:
    """Return the parameters by name, and whether there may be others. A union of objects has those of every branch."""
    root = root or {}
    objects = _alternatives(root, root)
    required = [{name for name in part_of(branch, "required", list) if isinstance(name, str)} for branch in objects]
    parameters: dict[str, Parameter] = {}
    for branch in objects:
        for name, schema in part_of(branch, "properties", dict).items():
            is_required = all(name in names for names in required)
            own = Parameter(schema if isinstance(schema, dict) else {}, _alternatives(schema, root))
            both = parameters.get(name)
            whole = {"anyOf": [both.schema, own.schema]} if both else own.schema
            parameters[name] = Parameter(whole, own.alternatives + (both.alternatives if both else []), is_required)
    is_open = any(
        branch.get("additionalProperties", bool(branch) and "properties" not in branch) is not False
        or "patternProperties" in branch
        for branch in objects
    )
    return parameters, is_open
