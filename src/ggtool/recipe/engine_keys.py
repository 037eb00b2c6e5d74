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
        "backend", "Where the model runs. `reference` is slow NumPy code."
    )
    device: Text | None = runtime_key("device", "The device, as `ggtool doctor` names it, such as CUDA1.", "-dev")
    threads: Annotated[Annotated[int, Interval(ge=1, le=1024)] | None, automatic(None)] = runtime_key(
        "n_threads",
        "CPU threads. Default: one for each performance core.",
        "-t",
    )
    ctx_size: Positions | None = runtime_key(
        "n_ctx",
        "Context size in tokens, divided among the slots. 0 is the model's maximum. Default: up to 32768 a slot.",
        "-c",
    )
    parallel: Annotated[int, Interval(ge=1, le=64), automatic(1)] = runtime_key(
        "n_slots", "The number of slots. Each runs one request at a time.", "-np"
    )
    kv_unified: bool = runtime_key("kv_unified", "Give every slot the whole --ctx-size.", "-kvu", "-no-kvu")
    max_queue: Annotated[int, Interval(ge=0, le=1 << 16)] = runtime_key(
        "max_queue", "How many requests may wait for a slot."
    )
    ubatch_size: Annotated[int, Interval(ge=1, le=8192)] | None = runtime_key(
        "prefill_rows", "Prompt tokens processed in one pass. Default: 512 on a GPU, else 128.", "-ub"
    )
    cache_type_k: CacheType = runtime_key("key_type", "The type of the KV cache's keys.", "-ctk")
    cache_type_v: CacheType = runtime_key("value_type", "The type of the KV cache's values.", "-ctv")
    kv_vram_cells: Positions | Literal["auto"] = setting(
        "auto", "Runtime", "How many tokens of the KV cache stay in VRAM. `auto` is as many as fit."
    )
    kv_host_memory: HostMemory = runtime_key(
        "kv_host_memory", "On CUDA, `pinned` keeps the rest in plain pinned memory."
    )
    vram: Size | None = runtime_key("vram_bytes", "The most VRAM to use, such as 12GiB. GB also means GiB.")
    vram_free: Size | None = runtime_key("vram_free_bytes", "Assume that this much VRAM is free.")
    vram_reserve: Size | None = runtime_key(
        "vram_reserve_bytes", "VRAM to leave free. Default: 256MiB, or 1GiB on Windows and WSL2."
    )
    ram_free: Size | None = runtime_key("ram_free_bytes", "Assume that this much RAM is free.")
    cache_ram: Annotated[int, Interval(ge=-1, le=1 << 30)] = setting(
        8192,
        "Runtime",
        "MiB of RAM for the prompt cache. -1 is half of what the model leaves, which is also the most.",
        "-cram",
    )
    ctx_checkpoints: Annotated[int, Interval(ge=0, le=1024)] = runtime_key(
        "max_checkpoints", "Prompt cache checkpoints for each conversation.", "-ctxcp", "--swa-checkpoints"
    )

    spec_type: Annotated[str, BeforeValidator(_chain_of)] = drafting_key(
        "spec_type", f"auto, none, or a list with commas of {', '.join(DRAFTERS)}."
    )
    spec_draft_n_max: DraftLength | None = drafting_key(
        "max_draft",
        "Draft length, up to 32, for all drafters but ngram-mod. "
        "Under `auto` it is a maximum, and 0 turns drafting off.",
        "--draft-max",
        "--draft",
        "--draft-n",
    )
    spec_draft_n_min_adaptive: Annotated[int, Interval(ge=1, le=MAX_DRAFT)] = drafting_key(
        "min_adaptive_draft", "The first and shortest draft of draft-mtp-adaptive."
    )
    spec_ngram_mod_n_max: DraftLength = drafting_key(
        "max_copy", "The longest draft of ngram-mod.", "--spec-lookup-n-max"
    )
    spec_ngram_mod_n_match: Annotated[int, Interval(ge=1, le=64)] | None = drafting_key(
        "min_copy_match", "Tokens that must match before ngram-mod drafts. Default: 2 under auto, else 8."
    )
    spec_draft_sampling: DraftSampling = drafting_key("draft_sampling", "How draft tokens are sampled.")
    spec_draft_p_min: Probability = drafting_key(
        "draft_p_min", "End a greedy or draft-simple draft at a token with a lower probability.", "--draft-p-min"
    )
    spec_draft_window: Positions = drafting_key(
        "draft_window", "The drafter sees only this many recent tokens. 0 is all."
    )
    spec_draft_depth_max: Positions = drafting_key(
        "draft_depth_max", "Stop drafting once the context is this long. 0 is never."
    )
    spec_ingest_tail: Positions = drafting_key(
        "ingest_tail", "The drafter reads only this many tokens at a prompt's end. 0 is all."
    )
    spec_width_band: Annotated[int, Interval(ge=1, le=512)] = drafting_key(
        "width_band", "The most tokens to verify in one pass while several slots are busy."
    )
    cache_type_k_draft: CacheType | None = drafting_key(
        "draft_key_type", "The type of the drafter's cached keys. Default: as -ctk.", "-ctkd", "--spec-draft-type-k"
    )
    cache_type_v_draft: CacheType | None = drafting_key(
        "draft_value_type", "The type of its cached values. Default: as -ctv.", "-ctvd", "--spec-draft-type-v"
    )

    def engine(self) -> EngineSettings:
        targets = {key.metadata["about"].engine_field: key.name for key in fields(EngineKeys)}
        return EngineSettings(
            **{target: getattr(self, key) for target, key in targets.items() if target},
            cache_bytes=None if self.cache_ram < 0 else self.cache_ram << 20,
            kv_vram_cells=None if self.kv_vram_cells == "auto" else self.kv_vram_cells,
        )
