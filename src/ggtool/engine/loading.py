"""From a model file and settings to an engine."""

import logging

from ggtool.backends.select import open_backend
from ggtool.engine.engine import Engine
from ggtool.engine.mtp_drafter import MtpDrafter
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import RUNNABLE_TYPES
from ggtool.models.batch import Capacity
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.architecture import Architecture, head_names

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768  # for each slot, unless the model's window is shorter
_KV_TYPES = {kind.name.lower(): kind for kind in RUNNABLE_TYPES}


def _draft_length(file: Gguf, settings: EngineSettings) -> int:
    has_head = bool(head_names(file))
    if settings.spec_type == "draft-mtp" and not has_head:
        raise file.metadata.error(
            "it has no MTP head to draft with; add one with `ggtool graft`, or pass --spec-type none"
        )
    return settings.max_draft if has_head and settings.spec_type != "none" else 0


def _slot_context(arch: Architecture, settings: EngineSettings) -> int:
    if settings.n_ctx is None:
        return min(arch.n_ctx_train, DEFAULT_CONTEXT)
    n_positions = (settings.n_ctx or arch.n_ctx_train) // settings.n_slots
    if n_positions < 2:
        raise GgtoolError(f"a context of {settings.n_ctx} leaves fewer than 2 positions for each slot")
    if n_positions > arch.n_ctx_train:
        log.warning(
            "a context of %d is longer than the %d that the model was trained for", n_positions, arch.n_ctx_train
        )
    return n_positions


def load_engine(file: Gguf, settings: EngineSettings, min_verify_rows: int = 1) -> Engine:
    """`min_verify_rows` makes room for wider passes than the drafter needs, to time them."""
    backend = open_backend(settings.backend, settings.n_threads)
    weights = Weights(file, backend)
    tokenizer = Tokenizer(file.metadata)
    if len(tokenizer) > weights.arch.n_vocab:
        raise file.metadata.error(f"it has {len(tokenizer)} tokens, but embeddings for only {weights.arch.n_vocab}")
    n_draft = _draft_length(file, settings)
    max_logged = max(n_draft, min_verify_rows - 1)
    n_verify_rows = settings.n_slots * (1 + max_logged)
    capacity = Capacity(
        n_positions=_slot_context(weights.arch, settings),
        n_slots=settings.n_slots,
        max_rows=settings.prefill_rows + n_verify_rows,
        max_outputs=n_verify_rows,
        max_logged=max_logged,
        key_type=_KV_TYPES[settings.key_type],
        value_type=_KV_TYPES[settings.value_type],
    )
    trunk = Trunk(weights, capacity)
    drafter = MtpDrafter(MtpHead(trunk), capacity, n_draft) if n_draft else None
    backend.load_weights()
    return Engine(trunk, drafter, tokenizer, settings.prefill_rows)
