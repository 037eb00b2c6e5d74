"""`graft --verify`."""

import json

import numpy as np
import pytest
from support.files import HEAD, TRUNK, float_tensor, rewrite, sha256
from support.processes import ggtool, ggtool_json

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.verify import verify
from ggtool.weights.codecs import read_floats


def test_a_head_that_belongs_passes(tmp_path):
    options = ("--head", HEAD, "--head-type", "q8_0", "--verify", "--backend", "cpu")
    result = ggtool_json("graft", TRUNK, *options, "-o", tmp_path / "out.gguf")
    assert (result["trunk_sha256"], result["trunk_verified"], result["head_tensors"]) == (sha256(TRUNK), True, 15)
    assert result["n_drafted"] > 40 and result["acceptance"] == result["n_accepted"] / result["n_drafted"] > 0.3


def test_a_head_that_fits_but_does_not_belong_fails(grafted, tmp_path):
    name = "blk.4.nextn.eh_proj.weight"
    swapped_halves = np.roll(read_floats(read_gguf(HEAD).tensors[name]), 256, axis=1)
    wrong = rewrite(grafted, tmp_path / "wrong.gguf", tensors={name: float_tensor("", swapped_halves)})
    result = ggtool("graft", wrong, "--verify", "--backend", "cpu", "--json", expect=1)
    assert json.loads(result.stdout)["acceptance"] < 0.1 and "does not belong" in result.stderr


def test_a_changed_trunk_fails(grafted, tmp_path):
    data = bytearray(grafted.read_bytes())
    data[read_gguf(grafted).data_start + 999] ^= 1
    (tmp_path / "changed.gguf").write_bytes(data)
    with pytest.raises(GgtoolError, match="has changed since the graft"):
        verify(tmp_path / "changed.gguf")
