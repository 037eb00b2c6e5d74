"""Put a model and its drafters together on a back end. Planning and serving both come through here."""

from dataclasses import dataclass, replace

from ggtool.backends.base import Backend
from ggtool.engine.build.draft_files import DraftFile, check_draft_file, draft_lengths
from ggtool.engine.build.drafter_kinds import DRAFTERS, uses_head
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import CACHE_TYPES
from ggtool.models.batch import Capacity
from ggtool.models.dflash import Dflash
from ggtool.models.image_encoder import ImageEncoder
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.weights.architecture import check_model
from ggtool.weights.vision import VisionShape, check_encoder

DEFAULT_CONTEXT = 32768  # for each slot, unless the model's window is shorter
_KV_TYPES = {kind.name.lower(): kind for kind in CACHE_TYPES}


@dataclass(frozen=True)
class EncoderLayout:
    file: Gguf
    shape: VisionShape
    min_rows: int
    max_rows: int
    is_apart: bool  # on the CPU, while the trunk is on a GPU

    def build(self, backend: Backend) -> ImageEncoder:
        with backend.counting_as("vision"):
            return ImageEncoder(self.file, self.shape, backend, self.max_rows)


@dataclass(frozen=True)
class Layout:
    """The buffer sizes, drafters and image encoder that follow from the settings."""

    capacity: Capacity
    prefill_rows: int
    drafts: dict[str, int]  # the chain of drafters, and the longest draft of each
    draft_file: DraftFile | None
    encoder: EncoderLayout | None = None


@dataclass(frozen=True)
class Models:
    trunk: Trunk
    head: MtpHead | None = None
    dflash: Dflash | None = None
    small: Trunk | None = None
    encoder: ImageEncoder | None = None


def _slot_context(n_ctx_train: int, settings: EngineSettings) -> int:
    if settings.n_ctx is None:
        return min(n_ctx_train, DEFAULT_CONTEXT)
    n_positions = (settings.n_ctx or n_ctx_train) // (1 if settings.kv_unified else settings.n_slots)
    if n_positions < 2:
        raise GgtoolError(f"a context of {settings.n_ctx} leaves fewer than 2 positions for each slot")
    return n_positions


def lay_out(file: Gguf, settings: EngineSettings, is_gpu: bool, draft_file: Gguf | None = None) -> Layout:
    """Fix every size that the settings leave open, with all positions in the fast tier."""
    arch, n_slots = check_model(file), settings.n_slots
    drafter = check_draft_file(draft_file, file, arch) if draft_file and settings.spec_type != "none" else None
    drafts = draft_lengths(file, drafter, settings)
    # A CPU gains nothing from a wider pass, and could not be interrupted during it.
    prefill_rows = settings.prefill_rows or (512 if is_gpu else 128)
    prefill_rows = min(prefill_rows, settings.max_prefill_rows or prefill_rows)
    max_logged = max([*drafts.values(), settings.min_verify_rows - 1])
    # The width band limits only shared passes, and never the row that ends a slot's prompt.
    n_verify_rows = max(1 + max_logged, min(n_slots * (1 + max_logged), settings.width_band + n_slots))
    capacity = Capacity(
        n_positions=_slot_context(arch.n_ctx_train, settings),
        n_slots=n_slots,
        max_rows=prefill_rows + n_verify_rows,
        max_outputs=n_verify_rows,
        max_logged=max_logged,
        key_type=_KV_TYPES[settings.key_type],
        value_type=_KV_TYPES[settings.value_type],
        may_share_range=settings.kv_host_memory == "auto",
        draft_window=settings.draft_window,
        draft_key_type=_KV_TYPES[settings.draft_key_type or settings.key_type],
        draft_value_type=_KV_TYPES[settings.draft_value_type or settings.value_type],
        reads_images=settings.images is not None,
    )
    uses_file = any(DRAFTERS[name].needs_file for name in drafts)
    layout = Layout(capacity, prefill_rows, drafts, drafter if uses_file else None)
    if (images := settings.images) is None:
        return layout
    shape, is_apart = check_encoder(images.encoder, arch), is_gpu and not images.offloads
    limits = images.row_limits(is_gpu and not is_apart)
    return replace(layout, encoder=EncoderLayout(images.encoder, shape, *limits, is_apart))


def _language_models(file: Gguf, backend: Backend, layout: Layout) -> Models:
    drafter = layout.draft_file
    trunk = Trunk(Weights(file, backend), layout.capacity, drafter.dflash.taps if drafter and drafter.dflash else ())
    head = MtpHead(trunk) if uses_head(list(layout.drafts)) else None
    if drafter is None:
        return Models(trunk, head)
    weights = Weights(backend.drafter_types(drafter.file), backend, drafter.arch)
    if drafter.dflash:
        return Models(trunk, head, dflash=Dflash(trunk, weights, drafter.dflash))
    return Models(trunk, head, small=Trunk(weights, layout.capacity.for_drafter(), drafts_for=trunk))


def assemble(file: Gguf, backend: Backend, layout: Layout) -> Models:
    """Build the models on a back end, all but an encoder that runs apart."""
    models, encoder = _language_models(file, backend, layout), layout.encoder
    backend.reserve_graphs(layout.capacity.max_outputs)  # for decoding rounds, so not for the encoder
    return replace(models, encoder=encoder.build(backend)) if encoder and not encoder.is_apart else models
