"""Settings of the runtime and the drafters."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from annotated_types import Interval
from pydantic import BeforeValidator

from ggtool.engine.build.drafter_kinds import DRAFTERS
from ggtool.engine.settings import MAX_DRAFT, DraftSampling, EngineSettings, HostMemory, Probability
from ggtool.recipe.setting import Positions, Size, Text, automatic, drafting_key, runtime_key, setting

CacheType = Literal["f16", "q8_0", "q4_0", "q3_0", "f32"]
DraftLength = Annotated[int, Interval(ge=0, le=MAX_DRAFT)]


def _chain_of(value: object) -> str:
    names = [str(name).strip().lower() for name in (value if isinstance(value, list) else str(value).split(","))]
    for name in names or [""]:
        if name not in DRAFTERS and names not in (["auto"], ["none"]):
            raise ValueError(f"{name!r} is not auto or none alone, nor one of {', '.join(DRAFTERS)}")
    if len({name.removesuffix("-adaptive") for name in names}) < len(names):
        raise ValueError(f"{value!r} names a drafter twice")
    return ",".join(names)


@dataclass(frozen=True)
class EngineKeys:
    backend: Literal["auto", "cuda", "opencl", "cpu", "reference"] = runtime_key(
        "backend", "Where to run; auto tries CUDA, an OpenCL GPU, then the CPU, and reference is slow NumPy."
    )
    device: Text | None = runtime_key(
        "device", "The device to run on, as `ggtool doctor` names it: CUDA0, OpenCL1 or CPU.", "-dev"
    )
    threads: Annotated[Annotated[int, Interval(ge=1, le=1024)] | None, automatic(None)] = runtime_key(
        "n_threads",
        "CPU threads. Default: one for each physical core, less the efficiency cores on Windows and macOS.",
        "-t",
    )
    ctx_size: Positions | None = runtime_key(
        "n_ctx", "Positions, shared by the slots; 0 is the model's window. Default: up to 32768 a slot.", "-c"
    )
    parallel: Annotated[int, Interval(ge=1, le=64), automatic(1)] = runtime_key(
        "n_slots", "Slots: requests that run at once.", "-np"
    )
    kv_unified: bool = runtime_key("kv_unified", "Give each slot the whole context, not a share.", "-kvu", "-no-kvu")
    max_queue: Annotated[int, Interval(ge=0, le=1 << 16)] = runtime_key(
        "max_queue", "Requests that may wait for a slot."
    )
    ubatch_size: Annotated[int, Interval(ge=1, le=8192)] | None = runtime_key(
        "prefill_rows", "Prompt tokens read in one pass. Default: 512 on a GPU, else 128.", "-ub"
    )
    cache_type_k: CacheType = runtime_key("key_type", "Type of cached keys.", "-ctk")
    cache_type_v: CacheType = runtime_key("value_type", "Type of cached values.", "-ctv")
    kv_vram_cells: Positions | Literal["auto"] = setting(
        "auto", "Runtime", "Positions kept in VRAM, with the rest in host memory; on the CPU, in memory and on disk."
    )
    kv_host_memory: HostMemory = runtime_key(
        "kv_host_memory", "CUDA's slow tier: auto maps it beside the fast one if that works; pinned is plain memory."
    )
    vram: Size | None = runtime_key("vram_bytes", "The most VRAM to count on, such as 12GiB. Default: what is free.")
    vram_free: Size | None = runtime_key("vram_free_bytes", "The VRAM to take as free. Default: ask the driver.")
    vram_reserve: Size | None = runtime_key(
        "vram_reserve_bytes", "Free VRAM to leave unused. Default: 256MiB, and 1GiB on Windows and WSL2."
    )
    ram_free: Size | None = runtime_key("ram_free_bytes", "The host memory to take as free. Default: ask the system.")
    cache_ram: Annotated[int, Interval(ge=-1, le=1 << 30)] = setting(
        8192, "Runtime", "MiB of host memory for the prompt cache; -1 is what the host can spare.", "-cram"
    )
    ctx_checkpoints: Annotated[int, Interval(ge=0, le=1024)] = runtime_key(
        "max_checkpoints", "Snapshots of recurrent state for each conversation.", "-ctxcp", "--swa-checkpoints"
    )

    spec_type: Annotated[str, BeforeValidator(_chain_of)] = drafting_key(
        "spec_type", f"auto, none, or drafters joined by commas: {', '.join(DRAFTERS)}. auto measures what pays."
    )
    spec_draft_n_max: DraftLength | None = drafting_key(
        "max_draft",
        "Tokens drafted in a round; under auto, the most. Default: by drafter.",
        "--draft-max",
        "--draft",
        "--draft-n",
    )
    spec_draft_n_min_adaptive: Annotated[int, Interval(ge=1, le=MAX_DRAFT)] = drafting_key(
        "min_adaptive_draft", "The shortest draft of draft-mtp-adaptive."
    )
    spec_ngram_mod_n_max: DraftLength = drafting_key(
        "max_copy", "The longest copy from the context.", "--spec-lookup-n-max"
    )
    spec_ngram_mod_n_match: Annotated[int, Interval(ge=1, le=64)] | None = drafting_key(
        "min_copy_match", "Tokens that must match before a copy. Default: 2 under auto, else 8."
    )
    spec_draft_sampling: DraftSampling = drafting_key("draft_sampling", "How drafts are drawn.")
    spec_draft_p_min: Probability = drafting_key(
        "draft_p_min", "End a greedy or draft-simple draft where its best token is below this chance.", "--draft-p-min"
    )
    spec_draft_window: Positions = drafting_key(
        "draft_window", "The latest positions that the drafter keeps; 0 is all."
    )
    spec_draft_depth_max: Positions = drafting_key("draft_depth_max", "The position where drafting stops; 0 is none.")
    spec_ingest_tail: Positions = drafting_key(
        "ingest_tail", "The drafter reads only this much of a prompt's end; 0 is all."
    )
    spec_width_band: Annotated[int, Interval(ge=1, le=512)] = drafting_key(
        "width_band", "The most rows to verify in a pass that slots share."
    )
    cache_type_k_draft: CacheType | None = drafting_key(
        "draft_key_type", "Type of the drafter's keys. Default: -ctk.", "-ctkd", "--spec-draft-type-k"
    )
    cache_type_v_draft: CacheType | None = drafting_key(
        "draft_value_type", "Type of the drafter's values. Default: -ctv.", "-ctvd", "--spec-draft-type-v"
    )

    def engine(self) -> EngineSettings:
        targets = {key.metadata["about"].engine_field: key.name for key in fields(EngineKeys)}
        return EngineSettings(
            **{target: getattr(self, key) for target, key in targets.items() if target},
            cache_bytes=None if self.cache_ram < 0 else self.cache_ram << 20,
            kv_vram_cells=None if self.kv_vram_cells == "auto" else self.kv_vram_cells,
        )
