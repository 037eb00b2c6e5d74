"""Every setting, once. Each is a recipe key and, with dashes for underscores, a flag."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval, MinLen
from pydantic import BeforeValidator

from ggtool.engine.settings import (
    MAX_DRAFT,
    Count,
    EngineSettings,
    Penalty,
    Probability,
    RepeatPenalty,
    Seed,
    Temperature,
    TopK,
)

WeightType = Literal["F32", "F16", "BF16", "Q8_0", "Q4_0", "PTQ1_0", "PQ2_0", "TQ1_0", "TQ2_0", "Q2_0"]
CacheType = Literal["f16", "q8_0", "q4_0", "f32"]
Text = Annotated[str, MinLen(1)]
Positions = Annotated[int, Interval(ge=0, le=1 << 24)]
Group = Literal["Model", "Runtime", "Drafting", "Sampling", "Server"]


def _size_in_bytes(value: object) -> int:
    """Memory is sold in powers of two, so GB means GiB."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([kmgt])(?:i?b)?|0", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 12GiB or 512MiB")
    return int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2]))) if match[1] else 0


Size = Annotated[int, BeforeValidator(_size_in_bytes)]


@dataclass(frozen=True)
class About:
    group: Group
    help: str
    aliases: tuple[str, ...]  # other flags, as llama-server spells them


def _setting(default: object, group: Group, help: str, *aliases: str) -> Any:
    return field(default=default, metadata={"about": About(group, help, aliases)})


@dataclass(frozen=True)
class Settings:
    """A sampling setting of None takes the model file's value, or else the engine's."""

    model: Text | None = _setting(None, "Model", "A GGUF file, a Hugging Face folder, or hf:OWNER/REPO.", "-m")
    convert_type: WeightType = _setting("Q8_0", "Model", "What a Hugging Face model is converted to, once.")

    backend: Literal["auto", "cuda", "opencl", "cpu", "reference"] = _setting(
        "auto", "Runtime", "Where to run; auto tries CUDA, an OpenCL GPU, then the CPU, and reference is slow NumPy."
    )
    threads: Annotated[int, Interval(ge=1, le=1024)] | None = _setting(
        None, "Runtime", "CPU threads. Default: one for each physical core.", "-t"
    )
    ctx_size: Positions | None = _setting(
        None, "Runtime", "Positions, shared by the slots; 0 is the model's window. Default: up to 32768 a slot.", "-c"
    )
    parallel: Annotated[int, Interval(ge=1, le=64)] = _setting(
        EngineSettings.n_slots, "Runtime", "Slots: requests that run at once.", "-np"
    )
    ubatch_size: Annotated[int, Interval(ge=1, le=8192)] | None = _setting(
        None, "Runtime", "Prompt tokens read in one pass. Default: 512 on a GPU, else 128.", "-ub"
    )
    cache_type_k: CacheType = _setting(EngineSettings.key_type, "Runtime", "Type of cached keys.", "-ctk")
    cache_type_v: CacheType = _setting(EngineSettings.value_type, "Runtime", "Type of cached values.", "-ctv")
    kv_vram_cells: Positions | Literal["auto"] = _setting(
        "auto", "Runtime", "Positions kept in VRAM, with the rest in host memory; on the CPU, in memory and on disk."
    )
    vram: Size | None = _setting(None, "Runtime", "The most VRAM to count on, such as 12GiB. Default: what is free.")
    vram_reserve: Size | None = _setting(None, "Runtime", "VRAM left for the driver and the desktop. Default: 1GiB.")

    spec_type: Literal["auto", "none", "draft-mtp"] = _setting(
        EngineSettings.spec_type, "Drafting", "The drafter; auto uses the file's MTP head if it has one."
    )
    spec_draft_n_max: Annotated[int, Interval(ge=0, le=MAX_DRAFT)] = _setting(
        EngineSettings.max_draft, "Drafting", "Tokens drafted in each round."
    )
    spec_draft_window: Positions = _setting(0, "Drafting", "The latest positions that the drafter keeps; 0 is all.")

    n_predict: Count = _setting(-1, "Sampling", "Most tokens in a reply; -1 is no limit.", "-n", "--predict")
    temp: Temperature | None = _setting(None, "Sampling", "Temperature; 0 is greedy.", "--temperature")
    top_k: TopK | None = _setting(None, "Sampling", "Keep this many tokens; 0 keeps all.")
    top_p: Probability | None = _setting(None, "Sampling", "Keep the best tokens up to this probability.")
    min_p: Probability | None = _setting(
        None, "Sampling", "Drop tokens below this share of the best one's probability."
    )
    seed: Seed | None = _setting(None, "Sampling", "Fixes the text; -1 draws a seed for each request.", "-s")
    presence_penalty: Penalty | None = _setting(None, "Sampling", "Subtracted from each recent token's logit.")
    frequency_penalty: Penalty | None = _setting(None, "Sampling", "Subtracted for each recent use of a token.")
    repeat_penalty: RepeatPenalty | None = _setting(None, "Sampling", "Divides each recent token's logit.")
    repeat_last_n: Count | None = _setting(None, "Sampling", "How many tokens count as recent; -1 is all.")

    host: Text = _setting("127.0.0.1", "Server", "The address to listen on.")
    port: Annotated[int, Interval(ge=0, le=65535)] = _setting(8080, "Server", "The port; 0 picks a free one.")
    alias: Text | None = _setting(None, "Server", "The model's name in replies. Default: its file name.", "-a")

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


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
