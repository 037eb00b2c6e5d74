"""Tell the two layouts of tensor type 42 apart.

First-generation Ternary-Bonsai files gave that id to what is now PQ2_0, with groups of 128; upstream
gave it to Q2_0, with groups of 64. No header field says which, but the offsets do.
"""

from collections.abc import Iterable
from dataclasses import replace

from ggtool.formats.tensors import LEGACY_Q2_0, Q2_0, StoredTensor
from ggtool.rounding import round_up


def legacy_tensors(tensors: Iterable[StoredTensor], file_bytes: int, alignment: int) -> dict[str, StoredTensor]:
    """All of one file's id-42 tensors in their true type, if it is a legacy file. Otherwise none."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    ends = [*(tensor.offset for tensor in ordered[1:]), file_bytes]
    retyped, is_legacy = {}, False
    for tensor, end in zip(ordered, ends, strict=False):
        if tensor.type != Q2_0:
            continue
        legacy = retyped[tensor.name] = replace(tensor, type=LEGACY_Q2_0)
        fits_upstream, fits_legacy = (
            end - tensor.offset in (form.n_bytes, round_up(form.n_bytes, alignment)) for form in (tensor, legacy)
        )
        if tensor.n_columns % LEGACY_Q2_0.block_weights or (fits_upstream and not fits_legacy):
            return {}
        is_legacy |= fits_legacy and not fits_upstream  # a tiny tensor fits both
    return retyped if is_legacy else {}
