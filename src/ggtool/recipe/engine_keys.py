"""Settings of the runtime and the drafters."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from ggtool.engine.settings import MAX_DRAFT, EngineSettings
from ggtool.recipe.setting import Positions, Size, setting

CacheType = Literal["f16", "q8_0", "q4_0", "f32"]


@dataclass(frozen=True)
class EngineKeys:
    backend: Literal["auto", "cuda", "opencl", "cpu", "reference"] = setting(
        "auto", "Runtime", "Where to run; auto tries CUDA, an OpenCL GPU, then the CPU, and reference is slow NumPy."
    )
    threads: Annotated[int, Interval(ge=1, le=1024)] | None = setting(
        None, "Runtime", "CPU threads. Default: one for each physical core.", "-t"
    )
    ctx_size: Positions | None = setting(
        None, "Runtime", "Positions, shared by the slots; 0 is the model's window. Default: up to 32768 a slot.", "-c"
    )
    parallel: Annotated[int, Interval(ge=1, le=64)] = setting(
        EngineSettings.n_slots, "Runtime", "Slots: requests that run at once.", "-np"
    )
    ubatch_size: Annotated[int, Interval(ge=1, le=8192)] | None = setting(
        None, "Runtime", "Prompt tokens read in one pass. Default: 512 on a GPU, else 128.", "-ub"
    )
    cache_type_k: CacheType = setting(EngineSettings.key_type, "Runtime", "Type of cached keys.", "-ctk")
    cache_type_v: CacheType = setting(EngineSettings.value_type, "Runtime", "Type of cached values.", "-ctv")
    kv_vram_cells: Positions | Literal["auto"] = setting(
        "auto", "Runtime", "Positions kept in VRAM, with the rest in host memory; on the CPU, in memory and on disk."
    )
    vram: Size | None = setting(None, "Runtime", "The most VRAM to count on, such as 12GiB. Default: what is free.")
    vram_reserve: Size | None = setting(None, "Runtime", "VRAM left for the driver and the desktop. Default: 1GiB.")

    spec_type: Literal["auto", "none", "draft-mtp"] = setting(
        EngineSettings.spec_type, "Drafting", "The drafter; auto uses the file's MTP head if it has one."
    )
    spec_draft_n_max: Annotated[int, Interval(ge=0, le=MAX_DRAFT)] = setting(
        EngineSettings.max_draft, "Drafting", "Tokens drafted in each round."
    )
    spec_draft_window: Positions = setting(0, "Drafting", "The latest positions that the drafter keeps; 0 is all.")

    def engine(self) -> EngineSettings:
        return EngineSettings(
            backend=self.backend,
            n_threads=self.threads,
            n_ctx=self.ctx_size,
            n_slots=self.parallel,
            prefill_rows=self.ubatch_size,
            key_type=self.cache_type_k,
            value_type=self.cache_type_v,
            spec_type=self.spec_type,
            max_draft=self.spec_draft_n_max,
            draft_window=self.spec_draft_window,
            n_fast_cells=None if self.kv_vram_cells == "auto" else self.kv_vram_cells,
            vram_bytes=self.vram,
            vram_reserve_bytes=EngineSettings.vram_reserve_bytes if self.vram_reserve is None else self.vram_reserve,
        )
