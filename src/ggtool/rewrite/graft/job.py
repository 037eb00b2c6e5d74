"""Put an MTP head on a trunk, take it off again, or write it to a file of its own.

A grafted file is a new header, the trunk's whole data section as it was, and the head's tensors.
Paths may be remote ones from `sources.locate`: all is checked from the headers before any weights are fetched.
"""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ggtool import __version__
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, alignment_of, read_gguf
from ggtool.formats.gguf_write import encode_header, pad, padded_chunks, place, write_gguf
from ggtool.formats.metadata import Value, ValueType, string, u32
from ggtool.formats.output import check_target, whole_or_nothing
from ggtool.formats.sniff import is_safetensors
from ggtool.hub import sources
from ggtool.progress import byte_progress
from ggtool.rewrite.graft.bare_trunk import bare_trunk
from ggtool.rewrite.graft.donor import Head, head_of
from ggtool.rewrite.graft.head_form import HeadForm, in_type, read_head
from ggtool.rewrite.provenance import TrainedFor, TrunkRecord, count_types, head_origin, is_provenance
from ggtool.rounding import round_up
from ggtool.weights.architecture import check_model, head_block_keys, head_names
from ggtool.weights.rotation import PREFIX

log = logging.getLogger(__name__)

AS_IT_IS = HeadForm()


@dataclass(frozen=True)
class Grafted:
    output: str
    bytes: int
    head_tensors: int
    trunk_sha256: str


@dataclass(frozen=True)
class Stripped:
    output: str
    bytes: int
    sha256: str
    verified: bool  # false if no hash applies: ggtool did not graft the file, or it was converted afterwards


@dataclass(frozen=True)
class Extracted:
    output: str
    bytes: int
    head_tensors: int


def head_keys(trunk: Gguf, head: Head) -> dict[str, Value]:
    """Return the keys that declare `head` and say where it came from."""
    origin = {
        "graft.tool": string(f"ggtool {__version__}"),
        "graft.donor.name": string(head.model_name),
        "graft.donor.file": string(head.paths[0].name),
        "graft.head_blocks": Value.array(ValueType.U32, [check_model(trunk).n_layers]),
        "graft.head_tensor_count": u32(len(head.tensors)),
    }
    return head_block_keys(trunk.metadata) | origin | (head.trained_for.encode() if head.trained_for else {})


def head_file_keys(values: dict[str, Value], name: str, trained_for: TrainedFor | None) -> dict[str, Value]:
    """Return the keys of a head-only file: a grafted model's, less the trunk's rotation, file type and record."""
    kept = (key for key in values if not (key.startswith((PREFIX, "general.file_type")) or is_provenance(key)))
    own = {"general.name": string(name)} | (trained_for.encode() if trained_for else {})
    return {key: values[key] for key in kept} | own


def graft(trunk_path: Path, head_path: Path, output: Path, form: HeadForm = AS_IT_IS, swap: bool = False) -> Grafted:
    """Write a trunk with a head added. `swap` takes its own head off first. A split trunk is joined as one file."""
    model = read_gguf(trunk_path)
    trunk = bare_trunk(model)
    if head_names(model) and not swap:
        raise model.metadata.error("it already has an MTP head; --replace swaps it, and --strip takes it off")
    head = read_head(head_path, trunk.model, form)
    values, alignment = trunk.model.metadata.values, alignment_of(model.metadata)

    new_keys = head_keys(trunk.model, head)
    record = TrunkRecord("0" * 64, count_types(trunk.model.tensors.values()), trunk.data_bytes, trunk.padding, {}, [])
    written = [*new_keys, *record.encode()]
    record.replaced.update({key: values[key] for key in written if key in values})
    record.added.extend(key for key in written if key not in values)
    head_table, data_bytes = place(head.tensors, alignment, round_up(trunk.data_bytes, alignment))

    def header(sha256: str) -> bytes:
        keys = values | new_keys | replace(record, sha256=sha256).encode()
        return pad(encode_header(keys, trunk.table + head_table, model.version), alignment)

    header_bytes, inputs = len(header(record.sha256)), model.paths + head.paths
    check_target(output, header_bytes + data_bytes, inputs)
    sources.download(trunk_path)
    sources.fetch(head.stored)
    with (
        whole_or_nothing(output, header_bytes + data_bytes, inputs) as file,
        byte_progress(output.name, data_bytes) as advance,
    ):
        file.seek(header_bytes)
        sha256 = trunk.stream_data(file.write, advance)
        for chunk in chain([bytes(-trunk.data_bytes % alignment)], padded_chunks(head.tensors, alignment)):
            advance(file.write(chunk))
        file.seek(0)
        file.write(header(sha256))
    if head.trained_for and head.trained_for.sha256 != sha256:
        log.warning(
            "%s was trained for %s (SHA-256 %.12s), and %s is another file (%.12s); "
            "`--verify` measures how many of its drafts are accepted",
            *(head.paths[0].name, head.trained_for.name, head.trained_for.sha256, model.path.name, sha256),
        )
    return Grafted(str(output), header_bytes + data_bytes, len(head.tensors), sha256)


def strip(path: Path, output: Path) -> Stripped:
    model = read_gguf(path)
    if not head_names(model):
        raise model.metadata.error("it has no MTP head to strip")
    trunk = bare_trunk(model)
    header = trunk.header()
    n_bytes = len(header) + trunk.data_bytes
    check_target(output, n_bytes, model.paths)
    sources.download(path)
    with whole_or_nothing(output, n_bytes, model.paths) as file, byte_progress(output.name, n_bytes) as advance:
        advance(file.write(header))
        sha256 = trunk.stream_data(file.write, advance)
    return Stripped(str(output), n_bytes, sha256, trunk.recorded_sha256 is not None)


def extract(path: Path, output: Path, head_path: Path | None = None, form: HeadForm = AS_IT_IS) -> Extracted:
    """Write the head of `path` alone. With `head_path`, write that head instead, as it would go on `path`."""
    if is_safetensors(path):
        raise GgtoolError(f"{path}: safetensors lack the keys of a head's file; use `TRUNK --head THIS --extract`")
    model = read_gguf(path)
    values = model.metadata.values
    if head_path is None and not form.embed_copy:
        head = in_type(head_of(model), form.type_name)
    else:
        trunk = bare_trunk(model).model
        head = read_head(head_path or path, trunk, form)
        values = trunk.metadata.values | head_keys(trunk, head)
    name = (None if head_path else head_origin(model.metadata)) or head.model_name
    values = head_file_keys(values, name, head.trained_for)
    inputs = model.paths + head.paths
    check_target(output, sum(tensor.n_bytes for tensor in head.tensors), inputs)
    sources.fetch(head.stored)
    return Extracted(str(output), write_gguf(output, values, head.tensors, inputs, model.version), len(head.tensors))
