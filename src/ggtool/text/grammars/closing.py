"""Closes a schema's objects to the keys that it names, as llama-server does. Given room, a model invents keys."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ggtool.text.schemas import Schema, every_schema, part_of, referred_to

_UNIONS = ("anyOf", "oneOf")
# With any of these, the schema itself decides about other keys.
_ABOUT_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_ABOUT_OTHER_KEYS |= {"if", "dependencies", "dependentSchemas", "dependentRequired"}


def _names(node: Schema) -> list[str]:
    required = (name for name in part_of(node, "required", list) if isinstance(name, str))
    return list(dict.fromkeys([*part_of(node, "properties", dict), *required]))


def _is_joint(node: Schema) -> bool:
    """Whether several schemas hold for its value at once. If each were closed, it would ban the others' keys."""
    others = sum(key in node for key in ("$ref", *_UNIONS))
    return bool(_names(node)) + len(part_of(node, "allOf", list)) + others > 1


def _members(node: Schema, root: Schema) -> Iterator[Schema]:
    """Yield the node, and each schema that it brings in for the same value."""
    pending: list[Any] = [node]
    seen = set[int]()
    for member in pending:  # it grows
        if isinstance(member, dict) and id(member) not in seen:
            seen.add(id(member))
            yield member
            pending.append(referred_to(member, root))
            pending += (branch for key in ("allOf", *_UNIONS) for branch in part_of(member, key, list))


def _described_twice(members: list[Schema], root: Schema) -> Iterator[Schema]:
    """Yield all that lies below a property which several members describe, and so is joint too."""
    properties = [each for member in members for each in part_of(member, "properties", dict).items()]
    counts = Counter(name for name, _ in properties)
    for inner in (inner for name, schema in properties if counts[name] > 1 for inner in every_schema(schema)):
        yield from _members(inner, root)


def with_objects_closed(schema: Schema) -> Schema:
    """Return a copy in which an object that lists its properties has no others, unless the schema says so."""
    root: Schema = json.loads(json.dumps(schema))
    groups = [list(_members(node, root)) if _is_joint(node) else [node] for node in every_schema(root)]
    left_open = {id(each) for group in groups for each in (*group[1:], *_described_twice(group, root))}
    for group in groups:
        lists_properties = any(isinstance(member.get("properties"), dict) for member in group)
        has_own_rule = any(member.keys() & _ABOUT_OTHER_KEYS for member in group)
        has_inner_patterns = any("patternProperties" in member for member in group[1:])
        if lists_properties and not (has_own_rule or has_inner_patterns or id(node := group[0]) in left_open):
            names = dict.fromkeys((name for member in group for name in _names(member)), True)
            node |= {"properties": names | part_of(node, "properties", dict), "additionalProperties": False}
    return root
