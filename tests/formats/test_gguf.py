"""The GGUF reader and writer, against the gguf package and against damage."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import HEAD, TRUNK, raw_tensor, rewrite, split

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import encode_header, pad, write_gguf
from ggtool.formats.metadata import STRUCT_CODES, Value, ValueType, u32
from ggtool.formats.tensors import F32, PQ2_0, RUNNABLE_TYPES, TensorSpec, TensorType
from ggtool.measure.summary import summarize

TRUNK_BYTES = TRUNK.read_bytes()
HEADER_BYTES = read_gguf(TRUNK).header_bytes


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf") / "file.gguf"


def test_reading_and_writing_agree_with_the_gguf_package(tmp_path):
    ours, theirs = read_gguf(HEAD), gguf.GGUFReader(HEAD)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: value.decode() for key, value in ours.metadata.values.items()} == fields
    assert [(t.name, t.shape, t.type.name, t.read_rows()) for t in ours.tensors.values()] == [
        (t.name, t.data.shape, t.tensor_type.name, t.data.tobytes()) for t in theirs.tensors
    ]
    assert rewrite(HEAD, tmp_path / "copy.gguf").read_bytes() == HEAD.read_bytes()


def test_block_sizes_agree_with_the_gguf_package():
    known = {kind.name: (int(kind), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    ours = {
        kind.name: (kind.ggml_id, kind.block_weights, kind.block_bytes) for kind in RUNNABLE_TYPES if kind.name in known
    }
    assert len(ours) >= 12 and ours.items() <= known.items()


def items_of(kind):
    if kind == ValueType.STRING:
        return st.text(max_size=12)
    layout = "<" + STRUCT_CODES[kind]
    size = struct.calcsize(layout)
    return (
        st.binary(min_size=size, max_size=size)
        .map(lambda data: struct.unpack(layout, data)[0])
        .filter(lambda x: x == x)
    )


@st.composite
def values(draw):
    kind = draw(st.sampled_from([*STRUCT_CODES, ValueType.STRING]))
    item = draw(items_of(kind) | st.lists(items_of(kind), max_size=4))
    return item, Value.array(kind, item) if isinstance(item, list) else Value.of(kind, item)


names = st.text("abc.é_0", min_size=1, max_size=8)
tensor_specs = st.tuples(st.sampled_from(RUNNABLE_TYPES), st.lists(st.integers(1, 3), min_size=1, max_size=4))


@given(
    st.dictionaries(names, values(), max_size=5),
    st.dictionaries(names, tensor_specs, max_size=4),
    st.sampled_from([2, 3]),
    st.sampled_from([1, 32, 4096]),
)
def test_whatever_is_written_reads_back(scratch, entries, specs, version, alignment):
    tensors = []
    for name, (kind, sizes) in specs.items():
        spec = TensorSpec(name, (*sizes[:-1], sizes[-1] * kind.block_weights), kind)
        tensors.append(raw_tensor(name, spec.shape, kind, np.random.default_rng(len(tensors)).bytes(spec.n_bytes)))
    keys = {key: value for key, (_, value) in entries.items()} | {"general.alignment": u32(alignment)}
    n_bytes = write_gguf(scratch, keys, tensors, version=version)

    model = read_gguf(scratch)
    assert (model.version, model.file_bytes, list(model.metadata.values.items())) == (
        version,
        n_bytes,
        list(keys.items()),
    )
    assert all(model.metadata.values[key].decode() == item for key, (item, _) in entries.items())
    assert [(t.name, t.shape, t.type, t.read_rows()) for t in model.tensors.values()] == [
        (t.name, t.shape, t.type, *t.chunks()) for t in tensors
    ]


@given(st.integers(1, HEADER_BYTES + 64) | st.integers(1, len(TRUNK_BYTES) - 32))
def test_a_cut_anywhere_is_reported(scratch, length):
    scratch.write_bytes(TRUNK_BYTES[:length])
    with pytest.raises(GgtoolError, match="cut short"):
        read_gguf(scratch)


# The sizes, and the tensor table, rather than the vocabulary between them.
header_offsets = st.integers(0, 1500) | st.integers(HEADER_BYTES - 3500, HEADER_BYTES) | st.integers(0, HEADER_BYTES)


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(header_offsets, st.binary(min_size=1, max_size=2) | st.just(b"\xff" * 8)), min_size=1, max_size=3
    )
)
def test_a_damaged_header_is_refused_in_one_line_or_stays_within_the_file(scratch, edits):
    data = bytearray(TRUNK_BYTES)
    for offset, replacement in edits:
        data[offset : offset + len(replacement)] = replacement
    scratch.write_bytes(data)
    try:
        summarize(scratch)
    except GgtoolError as error:
        assert str(error).startswith(str(scratch)) and "\n" not in str(error)
    else:
        assert all(t.offset + t.n_bytes <= len(data) for t in read_gguf(scratch).tensors.values())


def file_of(*table, data_bytes=4096):
    return pad(encode_header({}, table), 32) + bytes(data_bytes)


def file_with_value(kind, data):
    return encode_header({"key": Value(kind, data)}, []) + bytes(64)


VECTOR = TensorSpec("v", (16,), F32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"ggjt" + bytes(60), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1 is not supported"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors runs past its end"),
        (file_with_value(ValueType.STRING, struct.pack("<Q", 2**62)), "key key runs past its end"),
        (file_with_value(ValueType.ARRAY, struct.pack("<IQ", 8, 2**61)), "key key runs past its end"),
        (file_with_value(ValueType.ARRAY, struct.pack("<IQ", 9, 1) * 9), "nests arrays"),
        (file_with_value(ValueType.ARRAY, struct.pack("<IQ", 13, 1)), "unknown value type 13"),
        (file_of((TensorSpec("t", (4,), TensorType("?", 999, 1, 1)), 0)), "tensor t has the unknown type 999"),
        (file_of((TensorSpec("t", (2, 100), PQ2_0), 0)), "rows of 100, but PQ2_0 needs a multiple of 128"),
        (file_of((TensorSpec("t", (2**63, 2**63), F32), 0)), "cut short"),
        (file_of((TensorSpec("t", (0, 2**63), F32), 0)), "empty shape"),
        (file_of((VECTOR, 0), (VECTOR, 64)), "tensor v appears twice"),
        (file_of((VECTOR, 4)), "no multiple of 32"),
        (file_of((VECTOR, 0), (TensorSpec("w", (16,), F32), 32)), "v overlaps w"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(scratch, content, message):
    scratch.write_bytes(content)
    with pytest.raises(GgtoolError, match=message):
        read_gguf(scratch)


def test_shards_read_as_one_model_from_any_of_them(tmp_path):
    for path in split(TRUNK, tmp_path, 3):
        assert rewrite(path, tmp_path / "joined.gguf").read_bytes() == TRUNK_BYTES


def test_a_missing_renamed_or_foreign_shard_is_named(tmp_path):
    first, second, third = split(TRUNK, tmp_path, 3)
    second.unlink()
    with pytest.raises(GgtoolError, match=r"00002-of-00003\.gguf: shard 2 of 3 is missing"):
        read_gguf(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(GgtoolError, match="does not hold shard 2"):
        read_gguf(first)
    with pytest.raises(GgtoolError, match="is one of 3 shards"):
        read_gguf(first.rename(tmp_path / "model.gguf"))
