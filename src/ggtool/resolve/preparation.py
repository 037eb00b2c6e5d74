"""Downloading, converting, grafting and repacking a model's files: announced first, done once, and kept."""

import logging
from collections import Counter
from dataclasses import replace

from ggtool import system
from ggtool.backends.gpu.panels import CUDA_DRAFTER_PANELS, GPU_PANELS
from ggtool.backends.panels import CPU_PANELS, PanelLayout
from ggtool.backends.repack_cache import is_repacked, repacked_bytes, write_repacked
from ggtool.backends.select import open_target
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.output import existing_part, free_bytes, require_space
from ggtool.progress import format_bytes
from ggtool.recipe.schema import Settings
from ggtool.resolve.devices import preflight
from ggtool.resolve.files import ModelFiles, Part, find_files
from ggtool.resolve.forms import Given, Step
from ggtool.weights.architecture import EMBEDDING
from ggtool.weights.dflash import DRAFT_TO_TARGET, check_dflash_alone, is_dflash

log = logging.getLogger(__name__)

_QUICKLY_REPACKED_BYTES = 1 << 30


def layout_for(backend: str, cuda_layout: PanelLayout = GPU_PANELS) -> PanelLayout | None:
    """Return the order in which a back end reads weights, or None for the reference. `auto` looks at the hardware."""
    if backend == "auto":
        target = open_target(backend)
        target.close()
        backend = target.name
    return {"cuda": cuda_layout, "opencl": GPU_PANELS, "cpu": CPU_PANELS}.get(backend)


def _with_repack_step(part: Part, policy: str, backend: str, is_drafter: bool) -> Part:
    is_plain = isinstance(part.form, Given) and not part.form.is_remote
    is_quick = is_plain and sum(tensor.n_bytes for tensor in part.file.tensors.values()) < _QUICKLY_REPACKED_BYTES
    # Converting takes long even for a small file.
    converts = is_drafter and backend in ("auto", "cuda") and CUDA_DRAFTER_PANELS.retyped(part.file) != part.file
    cuda_layout = CUDA_DRAFTER_PANELS if converts else GPU_PANELS
    if policy == "off" or (policy == "auto" and is_quick and not converts):
        return part
    if backend == "auto" and is_repacked(part.file, cuda_layout):
        return part  # without opening the GPU twice
    if (layout := layout_for(backend, cuda_layout)) is None or is_repacked(part.file, layout):
        return part
    if policy == "auto" and is_quick and layout != CUDA_DRAFTER_PANELS:
        return part
    step = Step(f"repack for the {layout.name}", repacked_bytes(part.file, layout), system.cache_folder())
    # It only saves time, so unasked it never takes the last of a disk.
    if policy == "auto" and free_bytes(step.folder) < sum(each.n_bytes for each in part.steps) + 2 * step.n_bytes:
        log.info("the disk is too full to keep %s in kernel order, so each start repacks it", part.form.name)
        return part
    return replace(part, steps=[*part.steps, step], repack_as=layout)


def with_repacking(files: ModelFiles, backend: str) -> ModelFiles:
    """Add the steps that keep the model and its drafter in the back end's kernel order."""
    policy, weights = files.settings.repack_cache, {key: part for key, part in files.parts.items() if key != "mmproj"}
    repacked = {key: _with_repack_step(part, policy, backend, key == "model_draft") for key, part in weights.items()}
    return replace(files, parts=files.parts | repacked)


def with_checked_steps(files: ModelFiles, is_for_later: bool = False) -> ModelFiles:
    """Add the repacking, and refuse any work unless the model will then fit on a device that passes its check."""
    planned = with_repacking(files, files.settings.backend)
    is_whole = {EMBEDDING, "blk.0.attn_norm.weight"} <= files.model.tensors.keys()  # not a head or a drafter by itself
    if planned.steps and is_whole and preflight(files, is_for_later) == "cpu":
        return with_repacking(files, "cpu")
    return planned


def step_totals(files: ModelFiles) -> tuple[int, int]:
    """Return the bytes that the steps download, and all the bytes that they add to the disk."""
    return sum(step.n_bytes for step in files.steps if step.is_download), sum(step.n_bytes for step in files.steps)


def describe_steps(files: ModelFiles) -> list[str]:
    lines = []
    for part in (part for part in files.parts.values() if part.steps):
        lines.append(f"to prepare {part.form.name}, once:")
        lines += [f"{format_bytes(step.n_bytes):>10}  {step.action}" for step in part.steps]
    download, disk = map(format_bytes, step_totals(files))
    return [*lines, f"{download} to download, and {disk} of disk in all"] if lines else []


def _require_space(steps: list[Step]) -> None:
    """Check each disk by itself, since the hub's cache and ours may be on different ones."""
    needs, folders = Counter[int](), {}
    for step in steps:
        folder = existing_part(step.folder)
        needs[disk := folder.stat().st_dev] += step.n_bytes
        folders[disk] = folder
    for disk, n_bytes in needs.items():
        try:
            require_space(folders[disk], folders[disk], n_bytes)
        except GgtoolError as error:
            raise GgtoolError(f"{error}; see `ggtool cache list`, or set GGTOOL_CACHE and HF_HOME") from None


def _finish(part: Part, must_repack: bool) -> Part:
    path = part.form.prepare()
    file = read_gguf(path) if part.steps or path not in part.file.paths else part.file
    if DRAFT_TO_TARGET in file.tensors and is_dflash(file):
        check_dflash_alone(file)  # no header shows a bad table, and loading would find it only after all the work
    if part.repack_as:
        try:
            write_repacked(file, part.repack_as)
        except (GgtoolError, OSError) as error:
            if must_repack:
                raise
            log.warning("the weights could not be kept in kernel order, so each start repacks them: %s", error)
    return Part(part.form, file, [])


def run_steps(files: ModelFiles) -> ModelFiles:
    for line in describe_steps(files):
        log.info("%s", line)
    _require_space(files.steps)
    must_repack = files.settings.repack_cache == "on"
    return replace(files, parts={key: _finish(part, must_repack) for key, part in files.parts.items()})


def prepare_files(settings: Settings) -> ModelFiles:
    """Return the files that the settings name, ready to load."""
    return run_steps(with_checked_steps(find_files(settings)))
