"""Put a model together on a back end. Planning and serving both come through here."""

from dataclasses import dataclass

from ggtool.backends.base import Backend
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import RUNNABLE_TYPES
from ggtool.models.batch import Capacity
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.weights.architecture import check_model, head_names

DEFAULT_CONTEXT = 32768  # for each slot, unless the model's window is shorter
_KV_TYPES = {kind.name.lower(): kind for kind in RUNNABLE_TYPES}


@dataclass(frozen=True)
class Layout:
    """The settings with nothing left open."""

    capacity: Capacity
    prefill_rows: int
    n_draft: int


def _draft_length(file: Gguf, settings: EngineSettings) -> int:
    has_head = bool(head_names(file))
    if settings.spec_type == "draft-mtp" and not has_head:
        raise file.metadata.error(
            "it has no MTP head to draft with; add one with `ggtool graft`, or pass --spec-type none"
        )
    return settings.max_draft if has_head and settings.spec_type != "none" else 0


def _slot_context(n_ctx_train: int, settings: EngineSettings) -> int:
    if settings.n_ctx is None:
        return min(n_ctx_train, DEFAULT_CONTEXT)
    n_positions = (settings.n_ctx or n_ctx_train) // settings.n_slots
    if n_positions < 2:
        raise GgtoolError(f"a context of {settings.n_ctx} leaves fewer than 2 positions for each slot")
    return n_positions


def lay_out(file: Gguf, settings: EngineSettings, is_gpu: bool) -> Layout:
    """With every position in the fast tier."""
    n_positions, n_draft = _slot_context(check_model(file).n_ctx_train, settings), _draft_length(file, settings)
    # A CPU gains nothing from a wider pass, and could not be interrupted during it.
    prefill_rows = settings.prefill_rows or (512 if is_gpu else 128)
    max_logged = max(n_draft, settings.min_verify_rows - 1)
    n_verify_rows = settings.n_slots * (1 + max_logged)
    capacity = Capacity(
        n_positions=n_positions,
        n_slots=settings.n_slots,
        max_rows=prefill_rows + n_verify_rows,
        max_outputs=n_verify_rows,
        max_logged=max_logged,
        key_type=_KV_TYPES[settings.key_type],
        value_type=_KV_TYPES[settings.value_type],
        draft_window=settings.draft_window,
    )
    return Layout(capacity, prefill_rows, n_draft)


def assemble(file: Gguf, backend: Backend, layout: Layout) -> tuple[Trunk, MtpHead | None]:
    trunk = Trunk(Weights(file, backend), layout.capacity)
    return trunk, MtpHead(trunk) if layout.n_draft else None
