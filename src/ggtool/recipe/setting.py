"""What every setting declares, and the types that several share."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from annotated_types import Interval, MinLen
from pydantic import BeforeValidator

from ggtool.engine.settings import EngineSettings

Text = Annotated[str, MinLen(1)]
Positions = Annotated[int, Interval(ge=0, le=1 << 24)]
Group = Literal["Model", "Runtime", "Drafting", "Images", "Sampling", "Output", "Chat", "Server"]
GROUP_TITLES: dict[Group, str] = {
    "Server": "Server",
    "Runtime": "Device and memory",
    "Sampling": "Sampling",
    "Output": "Structured output and stop strings",
    "Chat": "Reasoning and chat templates",
    "Images": "Images",
    "Model": "Model files",
    "Drafting": "Speculative decoding",
}


def _size_in_bytes(value: object) -> int:
    """Parse a size such as 12GiB. Memory is sold in powers of two, so GB means GiB."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([kmgt])(?:i?b)?|0", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 12GiB or 512MiB")
    return int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2]))) if match[1] else 0


Size = Annotated[int, BeforeValidator(_size_in_bytes)]


def automatic(choice: int | None) -> BeforeValidator:
    """Return a validator that reads -1, which is llama-server's "decide for me", as `choice`."""
    return BeforeValidator(lambda value: choice if str(value).strip() == "-1" else value)


@dataclass(frozen=True)
class About:
    group: Group
    help: str
    aliases: tuple[str, ...]  # other flags, as llama-server spells them; a switch's `-no-x` turns it off
    is_path: bool  # in a recipe file it is relative to that file
    engine_field: str | None = None  # of EngineSettings, which takes the value as it is


def setting(default: object, group: Group, help: str, *aliases: str, is_path: bool = False) -> Any:
    return field(default=default, metadata={"about": About(group, help, aliases, is_path)})


def _engine_key(group: Group, name: str, help: str, *aliases: str) -> Any:
    """Declare a setting that becomes the field `name` of EngineSettings, and has that field's default."""
    return field(default=getattr(EngineSettings, name), metadata={"about": About(group, help, aliases, False, name)})


runtime_key, drafting_key = partial(_engine_key, "Runtime"), partial(_engine_key, "Drafting")
