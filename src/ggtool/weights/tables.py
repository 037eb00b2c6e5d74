"""Tells a file's tables from its other matrices: a table's rows are looked up, and never multiplied."""

from ggtool.formats.gguf_read import Gguf
from ggtool.weights.architecture import EMBEDDING, OUTPUT
from ggtool.weights.dflash import SELECTOR_TABLES, is_dflash


def is_table(file: Gguf, name: str) -> bool:
    """Whether a matrix is only looked up. An embedding is also the output if there is no other, except in DFlash."""
    if name == EMBEDDING:
        return OUTPUT in file.tensors or is_dflash(file)
    return name in SELECTOR_TABLES or name.endswith("embed_tokens.weight")
