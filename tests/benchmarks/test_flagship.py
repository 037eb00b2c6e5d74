"""The generator of the 27B's shape."""

import json

import numpy as np
import pytest
from support.flagship import N_VOCAB, random_chunks, write_flagship
from support.flagship_drafter import write_drafter

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import BF16, PTQ1_0, Q8_0, TensorSpec
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import decode
from ggtool.weights.dflash import check_dflash
from ggtool.weights.rotation import read_rotation

REAL_DATA_BYTES = 5_946_648_928 - 11_120_992  # the published file, less its header


def test_a_sparse_file_is_a_whole_model_of_the_published_size(tmp_path):
    model = read_gguf(write_flagship(tmp_path / "27b.gguf", content="sparse"))
    assert check_model(model).n_layers == 64 and len(read_rotation(model).matrices) == 401
    assert model.path.stat().st_size - model.tensors["output.weight"].offset == REAL_DATA_BYTES
    model.path.unlink()


def test_the_header_has_the_real_files_keys_tensors_and_offsets(shared, tmp_path):
    real = json.loads((shared / "spec/bonsai2-27b.json").read_text())
    trunk = read_gguf(write_flagship(tmp_path / "trunk", content="sparse"))
    head = read_gguf(write_flagship(tmp_path / "head", part="head", content="header"), header_only=True)
    trunk.path.unlink()
    start = trunk.tensors["output.weight"].offset
    assert real["tensors"] == [
        {
            "name": tensor.name,
            "shape": list(tensor.shape[::-1]),
            "type": tensor.type.name,
            "offset": tensor.offset - start,
        }
        for tensor in trunk.tensors.values()
    ]
    assert [(t["name"], tuple(t["shape"][::-1])) for t in real["mtp_tensors"]] == [
        (tensor.name, tensor.shape) for tensor in head.tensors.values()
    ]
    for key, expected in real["metadata"].items():
        if key.endswith("weight_names"):
            assert sorted(trunk.metadata.values[key].decode()) == sorted(expected)
        elif not key.startswith("general.") or key in trunk.metadata:
            assert trunk.metadata.values[key].decode() == pytest.approx(expected), key


@pytest.mark.parametrize("kind", [PTQ1_0, Q8_0, BF16], ids=lambda kind: kind.name)
def test_random_weights_keep_a_product_near_unit_variance(kind, monkeypatch):
    monkeypatch.setattr("support.flagship._POOL_WEIGHTS", 1 << 18)
    data = b"".join(random_chunks(TensorSpec("matrix", (32, 5120), kind), np.random.default_rng(0)))
    assert np.square(decode(data, kind)).reshape(32, 5120).sum(axis=1) == pytest.approx(1, abs=0.15)


def test_the_drafter_has_the_published_tensor_count_and_size(tmp_path):
    drafter = read_gguf(write_drafter(tmp_path / "dflash2.gguf", type_name="Q8_0"))
    assert check_dflash(drafter, N_VOCAB).taps == (6, 20, 34, 48, 62) and len(drafter.tensors) == 81
    # The published file has the tokenizer too, which is nearly all of the trunk's header.
    assert drafter.path.stat().st_size == pytest.approx(2_056_415_104 - 11_120_992, abs=200_000)
    drafter.path.unlink()
