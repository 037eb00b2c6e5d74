"""What the server and a model's process send each other.

The server sends a `Launch`, and then `Call`s. The child answers each call with `(id, answer)` pairs. Without being
asked it sends its `TextModel` before the weights load, its `Facts` once it is ready, and as it exits its last `Status`
and the `GgtoolError` that ended it, if any.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import TextModel
from ggtool.server.pool.description import Description

Method = Literal["generate", "cancel", "status", "act_on_slot", "erase_slot", "stop"]


@dataclass(frozen=True)
class Launch:
    """The settings with which a model's process starts."""

    settings: Settings
    auto_flags: dict[str, Any] | None = None  # under `--recipe auto`, from which the child chooses the settings


class Call(NamedTuple):
    """Asks the child's `Host` to run one of its methods."""

    id: int
    method: Method
    arguments: tuple[object, ...] = ()


@dataclass(frozen=True)
class Facts:
    """The description of a loaded model, which the status routes can give while it sleeps."""

    text: TextModel  # with no tokenizer built
    path: str
    description: Description
    n_ctx_train: int
    width: int
    bos_token: str
    eos_token: str
    end_ids: frozenset[int]
    backend: str
    kv_vram_cells: int
    max_draft: int
    pid: int  # of its process
    vram_bytes: int  # by the plan, and 0 on the CPU
    ram_bytes: int  # by the plan, without the prompt cache
