import re
from typing import get_args

import numpy as np
import pytest
from support.backends import Model, relative_error, same_bits
from support.files import DATA, TRUNK, float_tensor, rewrite, sha256

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import PTQ1_0
from ggtool.recipe.schema import WeightType
from ggtool.weights.codecs import FILE_TYPES
from ggtool.weights.quantize import quantize

GOLDEN = np.load(DATA / "bonsai-tiny.npz")


def convert(source, type_name, folder, **options):
    output = folder / f"{source.stem}-{type_name}.gguf"
    quantize(str(source), type_name, output, **options)
    return output


def test_every_offered_type_can_be_written():
    assert set(get_args(WeightType)) == set(FILE_TYPES)


@pytest.mark.parametrize("type_name", ["PQ2_0", "Q2_0"])
def test_a_repack_leaves_the_dense_head_alone_and_is_undone_to_the_byte(grafted, type_name, tmp_path):
    repacked = convert(grafted, type_name, tmp_path)
    before, after = read_gguf(grafted).tensors, read_gguf(repacked).tensors
    assert {name: t.type.name for name, t in after.items()} == {
        name: type_name if t.type == PTQ1_0 else t.type.name for name, t in before.items()
    }
    assert sha256(convert(repacked, "PTQ1_0", tmp_path)) == sha256(grafted)


@pytest.mark.parametrize(
    ("type_name", "tolerance"),
    [("F32", 1e-5), ("F16", 1e-5), ("BF16", 0.02), ("Q8_0", 0.03), ("Q2_0", 0.03), ("Q4_0", 0.4)],
)
def test_each_type_keeps_the_rotation_and_the_logits(type_name, tolerance, tmp_path):
    logits = Model(convert(TRUNK, type_name, tmp_path), "cpu").logits(GOLDEN["short_tokens"])
    assert relative_error(logits, GOLDEN["short_logits"]) < tolerance


def test_floats_that_hold_ternary_values_pack_without_loss(tmp_path):
    packed = convert(convert(TRUNK, "F16", tmp_path), "PQ2_0", tmp_path)
    assert same_bits(*(Model(path, "cpu").logits(GOLDEN["short_tokens"]) for path in (packed, TRUNK)))


@pytest.mark.parametrize("type_name", ["TQ1_0", "TQ2_0"])
def test_blocks_with_different_scales_are_not_merged(type_name, tmp_path):
    with pytest.raises(GgtoolError, match=f"cannot become {type_name} without loss: it has a scale for every 128"):
        convert(TRUNK, type_name, tmp_path, lossy=True)
    assert not list(tmp_path.iterdir())


def test_dense_weights_become_ternary_only_on_request(tmp_path):
    values = np.tile(np.array([4, 3, 1, 0], np.float32), (512, 64))  # rounds to 4, 4, 0, 0
    dense = rewrite(
        convert(TRUNK, "F32", tmp_path), tmp_path / "dense.gguf", tensors={"output.weight": float_tensor("", values)}
    )
    with pytest.raises(
        GgtoolError, match=re.escape(f"relative error of {(2 / 26) ** 0.5:.3g}, with 25% of weights zeroed")
    ):
        convert(dense, "PTQ1_0", tmp_path)
    assert not (tmp_path / "dense-PTQ1_0.gguf").exists()

    assert quantize(str(dense), "TQ1_0", tmp_path / "lossy.gguf", lossy=True).ternary_error > 0.1
    repacked = convert(convert(tmp_path / "lossy.gguf", "TQ2_0", tmp_path), "PTQ1_0", tmp_path)
    assert same_bits(*(Model(path, "cpu").logits([1, 2, 3]) for path in (tmp_path / "lossy.gguf", repacked)))
