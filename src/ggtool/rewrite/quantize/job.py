"""Convert, quantize or repack a model: choose each tensor's type, write the file, and report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.gguf_write import planned_gguf, write_gguf
from ggtool.formats.metadata import Value, u32
from ggtool.formats.sniff import is_safetensors
from ggtool.formats.tensors import FLOAT_TYPES, TERNARY_TYPES
from ggtool.hub import sources
from ggtool.rewrite.encoding import Encoder, Rewrite
from ggtool.rewrite.graft.head_norms import HeadNorms
from ggtool.rewrite.quantize import importance, size_report
from ggtool.rewrite.source import Source, gguf_source
from ggtool.rewrite.type_choice import SEARCHED_TYPES, TypeRule, choose_types
from ggtool.weights.architecture import block_index, check_model, count_trunk_layers, head_names
from ggtool.weights.codecs import Loss, require_decodable
from ggtool.weights.dflash import check_dflash_alone, is_dflash
from ggtool.weights.rotation import read_rotation
from ggtool.weights.weight_types import FILE_TYPES, main_type

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    rules: Sequence[TypeRule] = ()
    imatrix: str | None = None
    unrotate: bool = False
    trunk: str | None = None  # the model that a head or drafter in safetensors was made for
    head_norms: HeadNorms = "auto"


PLAIN = Options()


@dataclass(frozen=True)
class Quantized:
    output: str | None  # None for a dry run
    bytes: int
    tensor_types: dict[str, int]
    ternary_error: float | None  # relative RMS error of the dense tensors that were made ternary
    groups: list[size_report.Group]
    total: size_report.Group


def _open_gguf(path: Path, options: Options) -> Source:
    model = read_gguf(path)
    if options.trunk or options.head_norms == "raw":
        raise model.metadata.error("--trunk and --head-norms raw are for safetensors, and this is a GGUF")
    if is_dflash(model):
        check_dflash_alone(model)
    elif not head_names(model) or any(block_index(name) == 0 for name in model.tensors):
        check_model(model)
    elif not options.unrotate:  # a head alone, whose rotation keys may be its absent trunk's
        return gguf_source(model)
    if (rotation := read_rotation(model)) and options.unrotate:
        from ggtool.rewrite.unrotate import unrotated_source

        return unrotated_source(model, rotation)
    return gguf_source(model)


def open_source(source: str, options: Options = PLAIN, header_only: bool = False) -> Source:
    """Open a GGUF file or a checkpoint. With `header_only`, a source on the hub is not downloaded."""
    path = sources.locate(source) if header_only else sources.local_path(source)
    if not is_safetensors(path):
        return _open_gguf(path, options)
    from ggtool.rewrite.convert.checkpoint import checkpoint_source

    trunk = open_source(options.trunk, header_only=True) if options.trunk else None
    name = Path(source.partition("@")[0] if source.startswith(sources.PREFIX) else path.resolve()).name
    return checkpoint_source(path, name.removesuffix(".safetensors"), trunk, options.head_norms)


@dataclass(frozen=True)
class _Plan:
    source: Source
    values: dict[str, Value]
    rewrites: list[Rewrite]
    inputs: tuple[Path, ...]

    def header(self, output: Path) -> Gguf:
        return planned_gguf(output, self.values, [rewrite.spec for rewrite in self.rewrites])

    def report(self, output: str | None, n_bytes: int, losses: dict[str, Loss] | None) -> Quantized:
        total = size_report.sum_up("total", self.rewrites, losses)
        groups = size_report.by_group(self.rewrites, count_trunk_layers(self.source.metadata), losses)
        made_ternary = [each.source.name for each in self.rewrites if each.type in TERNARY_TYPES]
        loss = sum(((losses or {}).get(name, Loss()) for name in made_ternary), Loss())
        ternary_error = loss.relative_error if loss.energy else None
        return Quantized(output, n_bytes, total.tensor_types, ternary_error, groups, total)


def _plan(source_name: str, type_name: str | None, options: Options, header_only: bool) -> _Plan:
    if options.unrotate and main_type(type_name := type_name or "F16") in TERNARY_TYPES:
        raise GgtoolError(f"--unrotate gives dense weights, which {type_name} cannot hold; choose F16 or Q8_0")
    source = open_source(source_name, options, header_only)
    values, inputs, columns = dict(source.metadata.values), source.paths, None
    if options.imatrix:
        path = sources.local_path(options.imatrix)
        measured = importance.read_importance(path, source)
        inputs, columns = (*inputs, path), measured.columns
    kinds = choose_types(source, type_name, options.rules, columns)
    rewrites = [
        Rewrite(tensor, kind, columns.get(tensor.name) if columns and kind in SEARCHED_TYPES else None)
        for tensor, kind in zip(source.tensors, kinds, strict=True)
    ]
    for rewrite in rewrites:
        if rewrite.source.stored and not rewrite.copied:
            require_decodable(rewrite.source.stored)

    if any(rewrite.importance is not None and not rewrite.copied for rewrite in rewrites):
        values = {key: value for key, value in values.items() if not key.startswith(importance.KEY_PREFIX)}
        values |= measured.keys
    elif columns:
        log.warning("--imatrix changes nothing here: it helps only %s", ", ".join(k.name for k in SEARCHED_TYPES))
    if type_name:
        values["general.file_type"] = u32(FILE_TYPES[type_name])
    if any(not each.copied and each.type not in (*FLOAT_TYPES, *TERNARY_TYPES) for each in rewrites):
        values.setdefault("general.quantization_version", u32(2))
    return _Plan(source, values, rewrites, inputs)


def plan_output(source_name: str, type_name: str | None, output: Path, options: Options = PLAIN) -> Gguf:
    """Return the header that `quantize` would write."""
    return _plan(source_name, type_name, options, header_only=True).header(output)


def dry_run(source_name: str, type_name: str | None, options: Options = PLAIN) -> Quantized:
    plan = _plan(source_name, type_name, options, header_only=True)
    return plan.report(None, plan.header(Path("the output")).file_bytes, None)


def quantize(
    source_name: str, type_name: str | None, output: Path, lossy: bool = False, options: Options = PLAIN
) -> Quantized:
    """Write the model in another type. Without `type_name`, only the tensors that `options` name change."""
    plan = _plan(source_name, type_name, options, header_only=False)
    encoder = Encoder(plan.source.metadata.origin, lossy)
    n_bytes = write_gguf(output, plan.values, encoder.tensors(plan.rewrites), plan.inputs, plan.source.gguf_version)
    result = plan.report(str(output), n_bytes, encoder.losses)
    if result.ternary_error:
        log.warning("the weights were not ternary: rounding them gave a relative error of %.3g", result.ternary_error)
    return result
