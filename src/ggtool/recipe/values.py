"""Check one setting's value, the same way for a flag, a variable and a recipe."""

from dataclasses import fields
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from ggtool.recipe.schema import Settings
from ggtool.recipe.server_keys import Biases, Repeated
from ggtool.recipe.setting import Size

TYPES: dict[str, Any] = {setting.name: setting.type for setting in fields(Settings)}
_SWITCH_WORDS = {"enabled": "on", "disabled": "off"}  # llama-server takes these too


def choices_of(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is Union and get_args(kind)[1:] == (type(None),):
        kind = get_args(kind)[0]
    return get_args(kind) if get_origin(kind) is Literal else ()


def placeholder_of(kind: Any) -> str:
    """Return the word that stands for a setting's value in its help."""
    while kind != Size and get_origin(kind) in (Union, UnionType, Annotated):
        kind = get_args(kind)[0]
    if kind == Size:
        return "SIZE"
    words: dict[object, str] = {int: "N", float: "N", Literal: "NAME", dict: "JSON"}
    return words.get(get_origin(kind) or kind, "TEXT")


def is_switch(kind: Any) -> bool:
    return kind in (bool, bool | None)


def is_repeated(kind: Any) -> bool:
    """Whether its flag may be given several times."""
    return kind in (Repeated | None, Biases | None)


def parse_value(kind: Any, value: object) -> Any:
    """Numbers and switches may come as text, and a choice in either case. Raises ValueError with the problem."""
    word = str(value).strip().lower()
    word = _SWITCH_WORDS.get(word, word)
    if choices := choices_of(kind):
        if "off" in choices:
            word = {"true": "on", "1": "on", "false": "off", "0": "off"}.get(word, word)
        for choice in choices:
            if choice.lower() == word:
                return choice
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    if isinstance(value, bool) and not is_switch(kind):
        raise ValueError("true and false are not values of this setting")
    try:
        return TypeAdapter(kind).validate_python(word if is_switch(kind) else value)
    except ValidationError as error:
        problem = error.errors()[0]
        subject = problem["input"] if problem["type"] == "literal_error" else value
        raise ValueError(problem["msg"].removeprefix("Value error, ").replace("Input", repr(subject), 1)) from None
