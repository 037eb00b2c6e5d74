import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

from ggtool.errors import GgtoolError
from ggtool.formats.safetensors import INDEX_NAME, read_safetensors
from ggtool.weights.codecs import read_floats


def test_files_from_the_safetensors_package_read_back_as_shards(tmp_path):
    arrays = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(4, dtype=np.float16)}
    save_file({"a": arrays["a"], "ids": np.arange(2)}, tmp_path / "one.safetensors", {"format": "pt"})
    save_file({"b": arrays["b"]}, tmp_path / "two.safetensors")
    (tmp_path / INDEX_NAME).write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    for path in (tmp_path, tmp_path / INDEX_NAME):
        found = read_safetensors(path)
        assert {name: read_floats(t).tolist() for name, t in found.tensors.items()} == {
            k: v.tolist() for k, v in arrays.items()
        }
        assert found.unreadable == {"ids": "I64"}

    (tmp_path / "two.safetensors").unlink()
    with pytest.raises(GgtoolError, match=r"two\.safetensors: this shard is missing"):
        read_safetensors(tmp_path)
    (tmp_path / INDEX_NAME).write_text(json.dumps({"weight_map": {"a": "../one.safetensors"}}))
    with pytest.raises(GgtoolError, match="outside the folder"):
        read_safetensors(tmp_path)


def file_of(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(16)


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html><body>404", "HTML page"),
        (b"\x10\0\0", "cut short"),
        (struct.pack("<Q", 2**40) + b"{}", "not a safetensors file"),
        (struct.pack("<Q", 5000) + b"{}", "cut short"),
        (file_of(b'{"a": '), "broken JSON"),
        (file_of(b'{"a":' + b"[" * 100_000), "broken JSON"),
        (file_of({"a": entry([-4], 0, 16)}), "a.shape.0"),
        (file_of({"a": entry([8], 0, 32)}), "cut short: tensor a"),
        (file_of({"a": entry([2**40, 2**40], 0, 16)}), "but has 16"),
        (file_of({"a": entry([10**4000] * 2, 0, 16)}), "a.shape.0"),
        (file_of({"a": entry([2**63] * 300, 0, 16)}), "at most 64 items"),
        (file_of({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}), "b overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(GgtoolError, match=message):
        read_safetensors(tmp_path / "model.safetensors")
