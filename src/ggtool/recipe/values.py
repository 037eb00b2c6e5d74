"""Check one setting's value, the same way for a flag and for a recipe."""

from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from ggtool.recipe.schema import Settings

TYPES: dict[str, Any] = {setting.name: setting.type for setting in fields(Settings)}


def choices_of(kind: Any) -> tuple[str, ...]:
    return get_args(kind) if get_origin(kind) is Literal else ()


def parse_value(kind: Any, value: object) -> Any:
    """Numbers may come as text, and a choice in either case. Raises ValueError with the problem."""
    if choices := choices_of(kind):
        for choice in choices:
            if choice.lower() == str(value).strip().lower():
                return choice
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    if isinstance(value, bool):
        raise ValueError("true and false are not values of this setting")
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(
            error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", repr(value), 1)
        ) from None
