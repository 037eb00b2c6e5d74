"""The settings that a request can carry to a server, as its fields."""

import math
from collections.abc import Collection
from dataclasses import fields

from ggtool.chat.model import Json
from ggtool.engine.settings import Sampling
from ggtool.recipe.schema import Settings
from ggtool.recipe.server_keys import read_bias

_FIELDS = {option.name: option.name for option in fields(Sampling) if hasattr(Settings, option.name)} | {
    "temp": "temperature",
    "n_predict": "max_tokens",
    "dry_sequence_breaker": "dry_sequence_breakers",
    "reverse_prompt": "stop",
    "grammar": "grammar",
    "json_schema": "json_schema",
    "reasoning_budget": "reasoning_budget_tokens",
    "chat_template_kwargs": "chat_template_kwargs",
}
_VARIABLES = {
    "reasoning": "enable_thinking",
    "reasoning_effort": "reasoning_effort",
    "reasoning_preserve": "preserve_thinking",
}
REQUEST_KEYS = {*_FIELDS, *_VARIABLES, "grammar_file", "json_schema_file"}
_GRAMMARS = {"grammar", "json_schema", "response_format"}  # a request may have only one


def request_fields(settings: Settings, given: Collection[str]) -> Json:
    """Return a field for each setting that a flag has `given` or a recipe has changed. Files must have been read."""
    values = {key: value for key, value in vars(settings).items() if key in given or value != getattr(Settings, key)}
    if "logit_bias" in values:
        biases = map(read_bias, values["logit_bias"])
        values["logit_bias"] = {str(token): bias if math.isfinite(bias) else False for token, bias in biases}
    if "dry_sequence_breaker" in values:
        values["dry_sequence_breaker"] = [each for each in values["dry_sequence_breaker"] if each != "none"]
    if (reasoning := values.pop("reasoning", "auto")) != "auto":
        values["reasoning"] = reasoning == "on"
    if variables := {name: values[key] for key, name in _VARIABLES.items() if key in values}:
        values["chat_template_kwargs"] = values.get("chat_template_kwargs", {}) | variables
    return {field: values[key] for key, field in _FIELDS.items() if key in values}


def with_defaults(body: Json, defaults: Json) -> Json:
    """Lay a request's own fields over the defaults, as a server lays them over its settings."""
    own = {field: value for field, value in body.items() if value is not None}
    replaced = _GRAMMARS if own.keys() & _GRAMMARS else set()
    merged = {field: value for field, value in defaults.items() if field not in replaced} | own
    for field in ("chat_template_kwargs", "logit_bias"):
        if field in defaults and isinstance(own.get(field), dict):
            merged[field] = defaults[field] | own[field]
    return merged
