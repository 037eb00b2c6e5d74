"""The engine's settings, with the valid range of each value. Importing this is cheap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Interval

if TYPE_CHECKING:
    from ggtool.formats.gguf_read import Gguf

MAX_DRAFT = 32
KEPT_ROWS_BYTES = 256 << 20  # of recent images, for a prompt that must be read again
MIN_IMAGE_ROWS, MAX_CPU_IMAGE_ROWS, MAX_GPU_IMAGE_ROWS = 8, 1024, 4096  # the defaults
_INT_MAX = 2**31 - 1

Temperature = Annotated[float, Interval(ge=0, le=100)]
TopK = Annotated[int, Interval(ge=-1, le=_INT_MAX)]  # 0 and -1 keep every token
Probability = Annotated[float, Interval(ge=0, le=1)]
Penalty = Annotated[float, Interval(ge=-100, le=100)]
RepeatPenalty = Annotated[float, Interval(ge=0.01, le=100)]
DryFactor = Annotated[float, Interval(ge=0, le=100)]
Count = Annotated[int, Interval(ge=-1, le=_INT_MAX)]  # -1 means no limit
Seed = Annotated[int, Interval(ge=-(2**63), lt=2**64)]  # -1 draws one at random
DraftSampling = Literal["coupled", "probabilistic", "greedy"]
HostMemory = Literal["auto", "pinned"]


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen. The defaults are llama-server's."""

    temperature: Temperature = 0.8
    top_k: TopK = 40
    top_p: Probability = 0.95
    min_p: Probability = 0.05
    seed: Seed = -1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repeat_penalty: RepeatPenalty = 1
    repeat_last_n: Count = 64  # the tokens that the three penalties look at, prompt included
    dry_multiplier: DryFactor = 0  # 0 turns DRY off, and so does a base below 1
    dry_base: DryFactor = 1.75
    dry_allowed_length: Count = 2
    dry_penalty_last_n: Count = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False


@dataclass(frozen=True)
class ImageSettings:
    encoder: "Gguf"
    max_rows: int | None = None  # None is by where the encoder runs
    min_rows: int | None = None
    offloads: bool = True  # the encoder may run on a GPU

    def row_limits(self, is_on_gpu: bool) -> tuple[int, int]:
        """Return the fewest and the most rows of an image. A limit that is given moves the other's default."""
        most = self.max_rows or max(self.min_rows or 0, MAX_GPU_IMAGE_ROWS if is_on_gpu else MAX_CPU_IMAGE_ROWS)
        return self.min_rows or min(most, MIN_IMAGE_ROWS), most


@dataclass(frozen=True)
class EngineSettings:
    backend: str = "auto"
    n_threads: int | None = None
    n_ctx: int | None = None  # for all slots together. 0 is the model's own window
    n_slots: int = 1
    kv_unified: bool = False  # each slot gets all of `n_ctx`
    max_queue: int = 64
    prefill_rows: int | None = None
    max_prefill_rows: int | None = None  # a cap on that, or on the back end's own choice
    key_type: str = "f16"
    value_type: str = "f16"
    spec_type: str = "auto"  # or "none", or DRAFTERS joined by commas
    max_draft: int | None = None  # None is each drafter's own default
    min_adaptive_draft: int = 3
    max_copy: int = MAX_DRAFT
    min_copy_match: int | None = None
    draft_sampling: DraftSampling = "coupled"
    draft_p_min: float = 0
    draft_window: int = 0  # 0 is no limit, in this and the next two
    draft_depth_max: int = 0
    ingest_tail: int = 0
    draft_key_type: str | None = None
    draft_value_type: str | None = None
    width_band: int = 16
    cache_bytes: int | None = 8 << 30  # for the prompt cache. None is all that the host can spare
    max_checkpoints: int = 32
    kv_vram_cells: int | None = None  # for all slots together. None is as many as fit
    kv_host_memory: HostMemory = "auto"
    vram_bytes: int | None = None
    vram_free_bytes: int | None = None  # in place of the driver's figure
    vram_reserve_bytes: int | None = None  # None is by operating system
    ram_free_bytes: int | None = None  # in place of the operating system's figure
    device: str | None = None  # such as CUDA1. None is the back end's first
    min_verify_rows: int = 1  # room for wider passes than the drafter needs, to time them
    images: ImageSettings | None = None
