"""What a model's makers advise, and the sampling that a request gets where it names none."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ggtool.engine.settings import Sampling
from ggtool.formats.gguf_read import Gguf
from ggtool.recipe.schema import Settings
from ggtool.recipe.server_keys import read_bias
from ggtool.recipe.values import TYPES, parse_value
from ggtool.resolve.recognition import advising_model

_KEYS = {option.name: "temp" if option.name == "temperature" else option.name for option in fields(Sampling)}
_STORED_AS = {"repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"}  # in `general.sampling`


@dataclass(frozen=True)
class ModelCard:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling
    without_thought: Mapping[str, Any] = field(default_factory=dict)  # those that differ when thinking is off
    short_efforts: Mapping[str, int] = field(default_factory=dict)  # each means `medium`, with this budget


def _bonsai(min_p: float) -> ModelCard:
    return ModelCard(
        {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": min_p},
        {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5},
        # Told `low`, these think almost as long as for `xhigh`. The budgets are the two shortest in the makers' demo.
        {"minimal": 512, "low": 2048},
    )


CARDS = {"bonsai-2.5": _bonsai(min_p=0.0), "bonsai-2": _bonsai(min_p=0.05)}


def card_for(file: Gguf, settings: Settings) -> ModelCard:
    """Return the makers' advice for this file, without the values that the settings decide."""
    name = advising_model(settings.model or str(file.path), file, settings.fallback_card)
    card = CARDS.get(name or "", ModelCard())
    unset = {
        option: value for option, value in card.without_thought.items() if getattr(settings, _KEYS[option]) is None
    }
    return replace(card, without_thought=unset)


def _stored_value(file: Gguf, key: str) -> Any:
    values = file.metadata.values
    for stored in {f"general.sampling.{each}" for each in (key, _STORED_AS.get(key, key))} & values.keys():
        try:
            value = parse_value(TYPES[key], values[stored].decode())
        except ValueError as error:
            raise file.metadata.error(f"{stored}: {error}") from None
        return round(value, 6) if type(value) is float else value  # an F32 0.95 reads as 0.949999988
    return None


def default_sampling(file: Gguf, settings: Settings, card: ModelCard) -> Sampling:
    """Take each sampling value from the settings, or else from the card, or else from the file."""
    chosen = dict(card.sampling)
    for name, key in _KEYS.items():
        if key not in TYPES:
            continue
        value = getattr(settings, key)
        if value is None and name not in chosen:
            value = _stored_value(file, key)
        if value is not None:
            chosen[name] = value
    chosen["logit_bias"] = dict(map(read_bias, settings.logit_bias or ()))
    if (breakers := settings.dry_sequence_breaker) is not None:
        chosen["dry_sequence_breakers"] = [each for each in breakers if each != "none"]
    return Sampling(**chosen)
