"""The header of the grafted 27B, with no weights behind it."""

from ggtool.formats.gguf_write import encode_header, pad, place
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, f32, string, u32
from ggtool.formats.tensors import BF16, F32, PTQ1_0, Q8_0, TensorSpec
from ggtool.weights.architecture import head_tensors, read_architecture, trunk_tensors

_SIZES = {
    "block_count": 65, "nextn_predict_layers": 1, "context_length": 262_144, "embedding_length": 5120,
    "feed_forward_length": 17408, "attention.head_count": 24, "attention.head_count_kv": 4,
    "attention.key_length": 256, "rope.dimension_count": 64, "ssm.conv_kernel": 4, "ssm.state_size": 128,
    "ssm.group_count": 16, "ssm.time_step_rank": 48, "ssm.inner_size": 6144,
}  # fmt: skip


def _type_of(name, shape):
    if len(shape) == 1 or "conv1d" in name:
        return F32
    return Q8_0 if name.startswith("blk.64.") else BF16 if shape[0] == 48 else PTQ1_0


def write_flagship_header(path):
    values = {"general.architecture": string("qwen35"), "qwen35.attention.layer_norm_rms_epsilon": f32(1e-6)}
    values |= {f"qwen35.{key}": u32(size) for key, size in _SIZES.items()}
    arch = read_architecture(Metadata("27B", values), 248_320)
    shapes = trunk_tensors(arch).required | {"output.weight": (248_320, 5120)} | head_tensors(arch).required
    tensors = [TensorSpec(name, shape, _type_of(name, shape)) for name, shape in shapes.items()]
    rotation = {
        "version": u32(1),
        "block_size": u32(1024),
        "transform": string("normalized-sylvester-walsh-hadamard"),
        "axis": string("input-last-dimension"),
        "sign_mode": string("identity"),
        "gdn_v_grouped": boolean(True),
        "weight_names": Value.array(ValueType.STRING, [t.name for t in tensors[1:] if t.type == PTQ1_0]),
        "inverse_weight_names": Value.array(ValueType.STRING, ["token_embd.weight"]),
    }
    values |= {f"prism.hadamard.{key}": value for key, value in rotation.items()}
    path.write_bytes(pad(encode_header(values, place(tensors, 32)[0]), 32))
    return path
