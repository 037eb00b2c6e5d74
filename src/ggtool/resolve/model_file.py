"""From the settings to GGUF files that are ready to load: say what that takes, do it once, and keep the result."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

from ggtool import system
from ggtool.backends.panels import GPU_PANELS, PanelLayout
from ggtool.backends.repack_cache import is_repacked, repacked_bytes, write_repacked
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.output import existing_part, free_bytes, require_space
from ggtool.progress import format_bytes
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_forms import (
    Form,
    Given,
    HeadError,
    Step,
    draft_form,
    draft_header,
    model_form,
    model_header,
    without_head,
)
from ggtool.resolve.preflight import preflight
from ggtool.resolve.repack import layout_for
from ggtool.resolve.vision import encoder_form
from ggtool.weights.architecture import EMBEDDING

log = logging.getLogger(__name__)

_QUICKLY_REPACKED_BYTES = 1 << 30


@dataclass(frozen=True)
class _Work:
    form: Form
    header: Gguf
    steps: list[Step]
    layout: PanelLayout | None = None  # to repack into


def _layout_to_write(form: Form, header: Gguf, settings: Settings) -> PanelLayout | None:
    is_plain = isinstance(form, Given) and not form.is_remote
    is_small = sum(tensor.n_bytes for tensor in header.tensors.values()) < _QUICKLY_REPACKED_BYTES
    if settings.repack_cache == "off" or (settings.repack_cache == "auto" and is_plain and is_small):
        return None
    if settings.backend == "auto" and is_repacked(header, GPU_PANELS):
        return None  # without opening the GPU twice
    layout = layout_for(settings.backend)
    return None if layout is None or is_repacked(header, layout) else layout


def _plan(form: Form, settings: Settings) -> _Work:
    header, steps = form.plan()
    if (layout := _layout_to_write(form, header, settings)) is None:
        return _Work(form, header, steps)
    step = Step(f"repack for the {layout.name}", repacked_bytes(header, layout), system.cache_folder())
    # It only saves time, so unasked it never takes the last of a disk.
    if settings.repack_cache == "auto" and free_bytes(step.folder) < sum(s.n_bytes for s in steps) + 2 * step.n_bytes:
        log.info("the disk is too full to keep %s in kernel order, so each start repacks it", form.name)
        return _Work(form, header, steps)
    return _Work(form, header, [*steps, step], layout)


def _require_space(steps: list[Step]) -> None:
    """The hub's cache and ours may be on different disks."""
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


@dataclass(frozen=True)
class Preparation:
    """What is left to do for the model, and for its drafter and image encoder if it has those."""

    works: dict[str, _Work]  # by the key that names each
    must_repack: bool

    @property
    def steps(self) -> list[Step]:
        return [step for work in self.works.values() for step in work.steps]

    @property
    def download_bytes(self) -> int:
        return sum(step.n_bytes for step in self.steps if step.is_download)

    @property
    def disk_bytes(self) -> int:
        return sum(step.n_bytes for step in self.steps)

    def describe(self) -> list[str]:
        lines = []
        for work in (work for work in self.works.values() if work.steps):
            lines.append(f"to prepare {work.form.name}, once:")
            lines += [f"{format_bytes(step.n_bytes):>10}  {step.action}" for step in work.steps]
        totals = f"{format_bytes(self.download_bytes)} to download, and {format_bytes(self.disk_bytes)} of disk in all"
        return [*lines, totals] if lines else []

    def run(self) -> dict[str, Gguf]:
        for line in self.describe():
            log.info("%s", line)
        _require_space(self.steps)
        return {key: self._finish(work) for key, work in self.works.items()}

    def _finish(self, work: _Work) -> Gguf:
        path = work.form.prepare()
        model = read_gguf(path) if work.steps or path not in work.header.paths else work.header
        if work.layout:
            try:
                write_repacked(model, work.layout)
            except (GgtoolError, OSError) as error:
                if self.must_repack:
                    raise
                log.warning("the weights could not be kept in kernel order, so each start repacks them: %s", error)
        return model


def plan_preparation(settings: Settings) -> Preparation:
    """Fetches headers at most, and refuses a head that does not fit."""
    forms = {"model": model_form(settings), "model_draft": draft_form(settings)}
    works = {key: _plan(form, settings) for key, form in forms.items() if form}
    if encoder := encoder_form(settings):
        works["mmproj"] = _Work(encoder, *encoder.plan())
    return Preparation(works, must_repack=settings.repack_cache == "on")


def checked_preparation(settings: Settings, is_for_later: bool = False) -> Preparation:
    """If there is work to do, it is refused unless the model will then fit, on a device that passes its check."""
    preparation = plan_preparation(settings)
    headers = {key: work.header for key, work in preparation.works.items()}
    model = headers["model"]
    is_whole = {EMBEDDING, "blk.0.attn_norm.weight"} <= model.tensors.keys()  # not a head or a drafter by itself
    if not (preparation.steps and is_whole):
        return preparation
    backend = preflight(model, headers.get("model_draft"), headers.get("mmproj"), settings, is_for_later)
    return plan_preparation(replace(settings, backend="cpu")) if backend == "cpu" else preparation  # in its own order


def open_model_file(settings: Settings, header_only: bool = False) -> Gguf:
    """With `header_only` nothing is prepared: it is the header that the file will have, with no weights behind it."""
    if header_only:
        return model_header(settings)
    try:
        return checked_preparation(settings).run()["model"]
    except HeadError as error:
        return open_model_file(without_head(settings, error))


def open_draft_file(settings: Settings, header_only: bool = False) -> Gguf | None:
    if header_only:
        return draft_header(settings)
    return read_gguf(form.prepare()) if (form := draft_form(settings)) else None
