"""Whether the norms of a safetensors MTP head still need their +1.

Qwen stores w and computes with 1 + w; GGUF and MLX store 1 + w. Shifting twice, or never,
raises no error and ruins acceptance.
"""

from typing import Literal

from ggtool.errors import GgtoolError
from ggtool.formats.tensors import StoredTensor
from ggtool.weights.codecs import read_floats

HeadNorms = Literal["auto", "raw", "shifted"]


def needs_shift(head: list[StoredTensor], norms: HeadNorms, beside_raw_trunk: bool = False) -> bool:
    """A head that comes with its raw trunk is raw too, unless its norms plainly say otherwise."""
    if norms != "auto":
        return norms == "raw"
    # In this family every raw weight of the embedding norm lies between -1 and 0.
    witness = next(tensor for tensor in head if tensor.name.endswith("nextn.enorm.weight"))
    weights = read_floats(witness)
    if (weights > 0).all():
        return False
    if (weights < 0).all() or beside_raw_trunk:
        return True
    raise GgtoolError(
        f"{witness.path}: cannot tell whether the head's norms already have their +1; "
        "pass --head-norms raw (as Qwen saves them) or --head-norms shifted (as MLX does)"
    )
