"""Files as other tools write them."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from support.engines import SHORT, engine_for, generate
from support.files import HEAD, TRUNK, float_tensor, raw_tensor, rewrite

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType, f32, u32
from ggtool.formats.tensors import Q8_0, type_by_id
from ggtool.measure.summary import summarize
from ggtool.recipe.schema import Settings
from ggtool.resolve.resolved import resolve
from ggtool.rewrite.graft.job import graft
from ggtool.rewrite.quantize.job import quantize
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import read_floats


def test_ollamas_layout_gives_the_text_of_the_plain_file(tmp_path):
    arch = check_model(model := read_gguf(TRUNK))
    counts = [0 if is_recurrent else arch.attention.n_kv_heads for is_recurrent in arch.recurrent]
    sections = model.metadata.get_list("qwen35.rope.dimension_sections", int)
    keys = {
        "qwen35.attention.head_count_kv": Value.array(ValueType.U32, counts),
        "qwen35.rope.dimension_sections": Value.array(ValueType.I32, sections[:3]),
    }
    renamed = {name: tensor for name, tensor in model.tensors.items() if name.endswith("ssm_dt.bias")}
    tensors = dict.fromkeys(renamed) | {name.removesuffix(".bias"): tensor for name, tensor in renamed.items()}
    path = rewrite(TRUNK, tmp_path / "blob", keys, tensors | {"v.patch_embed.weight": float_tensor("", np.ones(32))})
    graft(path, HEAD, tmp_path / "grafted.gguf")
    expected, *others = (
        generate(engine_for(each), SHORT, max_tokens=8)[0] for each in (TRUNK, path, tmp_path / "grafted.gguf")
    )
    assert others == [expected] * 2 and summarize(path)["n_layers"] == arch.n_layers


@pytest.mark.parametrize("name", ["IQ4_XS", "Q3_K"])
def test_any_type_that_can_be_decoded_is_a_source(name, tmp_path):
    stored, target = GGMLQuantizationType[name], "blk.4.nextn.eh_proj.weight"
    kind, shape = type_by_id(stored), read_gguf(HEAD).tensors[target].shape
    blocks = np.random.default_rng(0).integers(1, 32, (shape[0], kind.row_bytes(shape[1])), np.uint8)
    donor = rewrite(HEAD, tmp_path / "head.gguf", tensors={target: raw_tensor("", shape, kind, blocks.tobytes())})
    graft(TRUNK, donor, tmp_path / "grafted.gguf")
    quantize(str(donor), "Q8_0", tmp_path / "quantized.gguf")
    expected = quants.dequantize(blocks, stored)
    for tensor in (read_gguf(tmp_path / file).tensors[target] for file in ("grafted.gguf", "quantized.gguf")):
        # Half a step of Q8_0, and the rounding of its scale.
        assert tensor.type == Q8_0 and np.abs(read_floats(tensor) - expected).max() <= np.abs(expected).max() / 200


def test_a_files_penalties_are_defaults(tmp_path):
    keys = {"general.sampling.penalty_repeat": f32(1.1), "general.sampling.penalty_last_n": u32(9)}
    sampling = resolve(Settings(model=str(rewrite(TRUNK, tmp_path / "m.gguf", keys)), backend="cpu")).text.sampling
    assert (sampling.repeat_penalty, sampling.repeat_last_n) == (1.1, 9)
