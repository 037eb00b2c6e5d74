"""Which matrices of a file are tables: their rows are looked up, and nothing is multiplied by them."""

from ggtool.formats.gguf_read import Gguf
from ggtool.weights.architecture import EMBEDDING, OUTPUT
from ggtool.weights.dflash import SELECTOR_TABLES, is_dflash


def is_table(file: Gguf, name: str) -> bool:
    """An embedding is also the output of a model that has no other. A DFlash drafter borrows its target's instead."""
    if name == EMBEDDING:
        return OUTPUT in file.tensors or is_dflash(file)
    return name in SELECTOR_TABLES or name.endswith("embed_tokens.weight")
