"""The header of the 27B with its head, and no weights behind it."""

from dataclasses import replace

from flagship import N_LAYERS, describe

from ggtool.formats.gguf_write import encode_header, pad, place
from ggtool.formats.tensors import BF16, Q8_0


def write_flagship_header(path, head_type=Q8_0, gate_type=BF16):
    keys, tensors = describe("PTQ1_0", N_LAYERS, "both")
    types = {Q8_0: head_type, BF16: gate_type}
    table, _ = place([replace(tensor, type=types.get(tensor.type, tensor.type)) for tensor in tensors], 32)
    path.write_bytes(pad(encode_header(keys, table), 32))
    return path
