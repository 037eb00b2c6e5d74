"""A JSON schema as zod, pydantic or OpenAPI write it, respelled for llguidance, less what that cannot enforce."""

import json

from ggtool.errors import RequestError
from ggtool.text.grammars.closing import with_objects_closed
from ggtool.text.grammars.grammar import Grammar, check_size
from ggtool.text.grammars.patterns import regular
from ggtool.text.schemas import Schema, rewritten, self_contained

MAX_PROPERTIES = 1024  # of one object. The library's time grows with their square
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems")
_FIRST_TO_GO = ("multipleOf", "maxLength", "minLength", "format", "pattern")
_NAMES = ("properties", "required")
_NOTHING: Schema = {"enum": []}


def _fails(schema: Schema) -> bool:
    """Whether it is beyond the library. One that allows nothing is the client's to mend."""
    is_error, problems = Grammar.of_plain_schema("", schema).problems
    return is_error and "nsatisfiable" not in problems[0]


def _with_null(node: Schema) -> Schema:
    """Return a schema that also allows null, as OpenAPI's `nullable` asks."""
    if isinstance(node.get("type"), str) and not {"enum", "const"} & node.keys():
        return node | {"type": [node["type"], "null"]}
    kept = {key: node[key] for key in ("$defs", "definitions") if key in node}  # where references look for them
    return kept | {"anyOf": [{key: value for key, value in node.items() if key not in kept}, {"type": "null"}]}


def _without_property_names(node: Schema) -> Schema:
    """Rewrite `propertyNames`, which zod uses for records, in keywords that the library knows."""
    names = {key: value for key, value in node["propertyNames"].items() if (key, value) != ("type", "string")}
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    if not names:
        return rest
    if len(names) > 1 or {"properties", "patternProperties"} & node.keys():
        return node
    values, closed = node.get("additionalProperties", True), rest | {"additionalProperties": False}
    if isinstance(names.get("pattern"), str):
        return closed | {"patternProperties": {names["pattern"]: values}}
    if isinstance(names.get("enum"), list):
        return closed | {"properties": {name: values for name in names["enum"] if isinstance(name, str)}}
    return node


class Respeller:
    """Takes one schema at a time, without those inside it."""

    def __init__(self, field: str) -> None:
        self._field = field
        self.dropped: list[str] = []

    def _respell_pattern(self, node: Schema) -> None:
        if isinstance(written := node.get("pattern"), str):
            node["pattern"], is_whole = regular(written)
            if not is_whole:
                self.dropped.append(f"the look-around or back-reference in the pattern {written}")
        # zod names each of its patterns with a format of its own.
        is_spelt_out = "format" in node and {"pattern", "allOf"} & node.keys()
        if is_spelt_out and Grammar.of_plain_schema("", {"format": node["format"]}).problems[1]:
            del node["format"]

    def _respell_key_patterns(self, node: Schema) -> None:
        spelt = [(regular(written), schema) for written, schema in node["patternProperties"].items()]
        node["patternProperties"] = {pattern: schema for (pattern, _), schema in spelt}
        alone = {"patternProperties": dict.fromkeys(node["patternProperties"], True)}
        if not all(is_whole for (_, is_whole), _ in spelt) or _fails(alone):
            self.dropped.append(f"patternProperties: {', '.join(node.pop('patternProperties'))}")
            node.pop("additionalProperties", None)

    def __call__(self, node: Schema) -> Schema:
        if node.get("not") in ({}, True):
            return _NOTHING
        node = dict(_without_property_names(node) if isinstance(node.get("propertyNames"), dict) else node)
        if any(isinstance(part := node.get(key), dict | list) and len(part) > MAX_PROPERTIES for key in _NAMES):
            raise RequestError(self._field, f"an object has more than the limit of {MAX_PROPERTIES} properties")
        self._respell_pattern(node)
        if isinstance(node.get("patternProperties"), dict):
            self._respell_key_patterns(node)
        for key in ("pattern", *_BOUNDS, *_SIZES):
            if key in node and _fails({key: node[key]}):
                self.dropped.append(f"{key}: {node.pop(key)}")
        for key in _FIRST_TO_GO:  # limits that each work may be too much together
            together = {name: node[name] for name in (*_FIRST_TO_GO, *_BOUNDS) if name in node}
            if key in node and len(together) > 1 and _fails(together):
                self.dropped.append(f"{key}: {node.pop(key)}")
        return _with_null(node) if node.get("nullable") is True else node


def _flattened(schema: Schema) -> Schema:
    """Move each inner schema into a definition of its own, because the library reads JSON only 128 deep."""
    parts: dict[str, Schema] = {}

    def set_aside(node: Schema) -> Schema:
        parts[name := f"part{len(parts)}"] = node
        return {"$ref": f"#/$defs/{name}"}

    whole = self_contained(schema, schema)
    definitions = {name: rewritten(each, set_aside) for name, each in whole.pop("$defs", {}).items()}
    flat: Schema = rewritten(whole, set_aside)
    return flat | {"$defs": definitions | parts}


def json_grammar(field: str, schema: Schema) -> Grammar:
    check_size(field, json.dumps(schema))
    respell = Respeller(field)
    plain = rewritten(with_objects_closed(schema), respell)
    grammar = Grammar.of_plain_schema(field, plain, tuple(respell.dropped))
    is_error, problems = grammar.problems
    is_too_deep = is_error and "recursion limit" in problems[0]
    return Grammar.of_plain_schema(field, _flattened(plain), grammar.dropped) if is_too_deep else grammar
