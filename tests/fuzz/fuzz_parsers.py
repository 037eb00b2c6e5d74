"""Coverage-guided fuzzing of the file parsers. It needs the `fuzz` extra, and pytest does not run it.

    python tests/fuzz/fuzz_parsers.py gguf|safetensors FOLDER [libFuzzer's flags, such as -max_total_time=600]

FOLDER keeps the corpus. An input must be described, or refused with a GgtoolError.
"""

import json
import struct
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggtool"]):
    from ggtool.errors import GgtoolError
    from ggtool.formats.gguf_read import read_gguf
    from ggtool.formats.gguf_write import encode_header, pad, place
    from ggtool.formats.metadata import Value, ValueType, u32
    from ggtool.formats.safetensors import INDEX_NAME, read_safetensors
    from ggtool.formats.tensors import F32, PQ2_0, Q2_0, TensorSpec
    from ggtool.measure.summary import summarize
    from ggtool.rewrite.provenance import read_record

DATA = Path(__file__).parents[1] / "data"
SPARSE_BYTES = 4 << 20  # room for the tiny models' tensors, so that a header alone reaches the model checks


def gguf_seeds(scratch):
    from ggtool.rewrite.graft.job import graft  # here, so that it is not instrumented

    graft(DATA / "bonsai-tiny.gguf", DATA / "bonsai-tiny-head.gguf", scratch / "grafted.gguf")
    for path in (scratch / "grafted.gguf", *DATA.glob("*.gguf")):
        model = read_gguf(path)
        values = {key: value for key, value in model.metadata.values.items() if not key.startswith("tokenizer.")}
        values["tokenizer.ggml.tokens"] = Value.array(ValueType.STRING, ["a", "é"])
        yield encode_header(values, place(model.tensors.values(), 32)[0])
    nested = Value(ValueType.ARRAY, struct.pack("<IQ", ValueType.ARRAY, 1) + Value.array(ValueType.F32, [1]).data)
    values = {"nested": nested, "general.alignment": u32(64), "split.count": u32(1), "split.no": u32(0)}
    legacy = TensorSpec("q", (8, 128), PQ2_0)
    table, _ = place([legacy, TensorSpec("v", (16,), F32)], 64)
    yield pad(encode_header(values, table), 64)
    yield pad(encode_header(values, [(replace(legacy, type=Q2_0), 0), table[1]]), 64)


def safetensors_seeds(scratch):
    tensors = {
        "__metadata__": {"format": "pt"},
        "mtp.fc.weight": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
        "scalar": {"dtype": "F32", "shape": [], "data_offsets": [16, 20]},
        "ids": {"dtype": "I64", "shape": [1], "data_offsets": [20, 28]},
    }
    text = json.dumps(tensors).encode()
    yield text
    yield struct.pack("<Q", len(text)) + text + bytes(28)
    yield json.dumps({"weight_map": {"mtp.fc.weight": "model.safetensors", "b": "other.safetensors"}}).encode()


def survives(read, path):
    with suppress(GgtoolError):
        tensors = read(path).tensors.values()
        assert all(tensor.offset + tensor.n_bytes <= tensor.path.stat().st_size for tensor in tensors)
        json.dumps(summarize(path))


def read_gguf_and_record(path):
    model = read_gguf(path)
    read_record(model.metadata)
    return model


def fuzz_gguf(scratch, data):
    path = scratch / "model.gguf"
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        survives(read_gguf_and_record, path)
        file.truncate(len(data) + SPARSE_BYTES)
    survives(read_gguf_and_record, path)


def drawn_header(data):
    """Well-formed JSON with fuzzed values, which mutated text seldom is."""
    draw = atheris.FuzzedDataProvider(data)

    def number():
        return draw.PickValueInList([draw.ConsumeIntInRange(0, 16), draw.ConsumeInt(9), 10**4000, 0.5, None, "4"])

    header = {}
    for _ in range(draw.ConsumeIntInRange(0, 4)):
        header[draw.PickValueInList(["", "mtp."]) + draw.ConsumeUnicode(3)] = {
            "dtype": draw.PickValueInList(["F32", "F16", "BF16", "I64", draw.ConsumeUnicode(2)]),
            "shape": [number() for _ in range(draw.ConsumeIntInRange(0, 3))],
            "data_offsets": [number(), number()],
        }
    return json.dumps(header).encode()


def fuzz_safetensors(scratch, data):
    """As a file, as the JSON inside a file, as that JSON's values, and as an index."""
    path = scratch / "model.safetensors"
    for target, content in (
        (path, data),
        *((path, struct.pack("<Q", len(text)) + text + bytes(64)) for text in (data, drawn_header(data))),
        (scratch / INDEX_NAME, data),
    ):
        target.write_bytes(content)
        survives(read_safetensors, target)


def main():
    program, kind, corpus, *flags = sys.argv
    seeds, fuzz = {"gguf": (gguf_seeds, fuzz_gguf), "safetensors": (safetensors_seeds, fuzz_safetensors)}[kind]
    Path(corpus).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for index, seed in enumerate(seeds(Path(scratch))):
            Path(corpus, f"seed-{index}").write_bytes(seed)
        atheris.Setup([program, corpus, *flags], lambda data: fuzz(Path(scratch), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
