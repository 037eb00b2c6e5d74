"""The memory and disk that fitting will take, from the model's sizes alone."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from ggtool import system
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.output import free_bytes
from ggtool.progress import format_bytes, format_gib
from ggtool.training.collecting import REPLY_TOKENS
from ggtool.training.fitting.fitter import StepSize
from ggtool.training.fitting.head_weights import head_specs
from ggtool.training.fitting.objective import N_DRAFTS, PIECE_ROWS, shortlist_size
from ggtool.training.fitting.optimizer import block_sizes
from ggtool.training.replies import row_type
from ggtool.weights.architecture import OUTPUT, Architecture, check_model

DEFAULT_DATA_BYTES = 16 << 30
MIN_DATA_ROWS = 2048
_STEP_ANCHORS = (1024, 768, REPLY_TOKENS)  # the first that fits is taken
_PROCESS_BYTES = 1 << 30  # Python, PyTorch and the tokenizer, and what the allocator keeps
_CUDA_BYTES = 1 << 30  # libraries' workspaces, the caching allocator's gaps, and Windows' margin against paging


@dataclass(frozen=True)
class FreeMemory:
    """The host memory and VRAM that are free for fitting."""

    host_bytes: int
    vram_bytes: int | None = None  # None fits on the CPU
    card: str = "cuda:0"  # whose VRAM that is, in PyTorch's words

    @staticmethod
    def found(settings: EngineSettings) -> "FreeMemory":
        """Measure the card that `--device` names, or else the first. PyTorch cannot reach a device of OpenCL's."""
        host_bytes, name = settings.ram_free_bytes or system.available_memory_bytes(), settings.device or "CUDA0"
        index = name.lower().removeprefix("cuda")
        if settings.backend in ("cpu", "reference") or not (index.isdecimal() and torch.cuda.is_available()):
            return FreeMemory(host_bytes)
        if int(index) >= (n_cards := torch.cuda.device_count()):
            raise GgtoolError(f"--device {name}: the last card that PyTorch finds is CUDA{n_cards - 1}")
        card = f"cuda:{int(index)}"
        vram_bytes = settings.vram_free_bytes or torch.cuda.mem_get_info(card)[0]
        return FreeMemory(host_bytes, min(vram_bytes, settings.vram_bytes or vram_bytes), card)


@dataclass(frozen=True)
class FittingPlan:
    device: str
    size: StepSize
    items: dict[str, int]  # the device's memory, by use
    host_bytes: int  # on the CPU, those too

    @property
    def device_bytes(self) -> int:
        return sum(self.items.values())


def _state_bytes(arch: Architecture) -> tuple[int, int]:
    """Return the bytes of the weights, and those of the optimizer."""
    shapes = [spec.shape for spec in head_specs(arch).values()]
    n_weights = sum(map(math.prod, shapes))
    n_bases = sum(shape[axis] * block for shape in shapes for axis, block in block_sizes(shape, arch.width).items())
    return 4 * n_weights, 4 * (n_weights + 2 * n_bases)


def _working_bytes(arch: Architecture, size: StepSize, n_positions: int) -> int:
    """Return a step's peak bytes: its activations if every draft is right, or the optimizer's copies of a matrix."""
    d, heads, n_listed = arch.width, arch.attention, shortlist_size(arch.width, arch.n_vocab)
    largest = max(math.prod(spec.shape) for spec in head_specs(arch).values())
    n_queries, n_keys = heads.n_heads * heads.head_size, n_positions + (N_DRAFTS - 1) * REPLY_TOKENS
    # CUDA's attention in F32 keeps its scores, and a copy of each key and value for every head.
    entering = 10 * d + 2 * N_DRAFTS * n_queries
    drafting = entering + 3 * arch.ffn_width + 6 * d + 6 * n_queries + heads.n_heads * n_keys
    activations = size.n_rows * entering + N_DRAFTS * size.n_anchors * drafting
    loss = n_listed * (d * 3 // 2 + 8 * PIECE_ROWS)
    return 4 * max(activations + loss + largest, 4 * largest)


def plan_fitting(trunk: Gguf, n_positions: int, memory: FreeMemory) -> FittingPlan:
    arch = check_model(trunk)
    weight_bytes, optimizer_bytes = _state_bytes(arch)
    table_bytes = 2 * arch.n_vocab * arch.width * (1 + (OUTPUT in trunk.tensors))
    for n_anchors in _STEP_ANCHORS:
        size = StepSize(n_anchors, max(n_positions, 2 * n_anchors))
        items = {"weights": weight_bytes, "gradients": weight_bytes, "optimizer": optimizer_bytes}
        items["step"] = _working_bytes(arch, size, n_positions)
        if memory.vram_bytes is None:
            items |= {"tables": table_bytes, "reserve": _PROCESS_BYTES}
            plan = FittingPlan("cpu", size, items, sum(items.values()))
            needs = [("memory", plan.host_bytes, memory.host_bytes)]
        else:
            host_bytes = table_bytes + weight_bytes + 2 * _PROCESS_BYTES
            plan = FittingPlan(memory.card, size, items | {"reserve": _CUDA_BYTES}, host_bytes)
            needs = [("VRAM", plan.device_bytes, memory.vram_bytes), ("host memory", host_bytes, memory.host_bytes)]
        if not (lacks := [need for need in needs if need[1] > need[2]]):
            return plan
    place, n_needed, n_free = lacks[0]
    uses = ", ".join(f"{item} {format_gib(n_bytes)}" for item, n_bytes in plan.items.items())
    raise GgtoolError(
        f"fitting a head for {trunk.path.name} needs {format_gib(n_needed)} of {place}, and has {format_gib(n_free)}"
        + (f" ({uses})" if place != "host memory" else "")
        + ("; --backend cpu fits in main memory" if place == "VRAM" else "")
    )


def plan_disk(arch: Architecture, folder: Path, asked_bytes: int | None) -> int:
    """Return the bytes that replies may take. What `folder` holds from an earlier run counts as free."""
    weight_bytes, optimizer_bytes = _state_bytes(arch)
    other_bytes = 2 * (weight_bytes + optimizer_bytes)  # a checkpoint and the next, or later the heads that are judged
    n_free = free_bytes(folder) + sum(path.stat().st_size for path in folder.glob("*"))
    least_bytes = MIN_DATA_ROWS * row_type(arch.width).itemsize
    if asked_bytes is not None and asked_bytes < least_bytes:
        raise GgtoolError(
            f"--data-limit must be {format_bytes(1.05 * least_bytes)} or more, for {MIN_DATA_ROWS:,} tokens"
        )
    data_bytes = asked_bytes or max(least_bytes, min(DEFAULT_DATA_BYTES, (n_free - other_bytes) // 2))
    if data_bytes + other_bytes > n_free:
        raise GgtoolError(
            f"training needs {format_bytes(data_bytes)} for replies and {format_bytes(other_bytes)} for checkpoints in "
            f"{folder.parent}, which has {format_bytes(n_free)}; lower --data-limit, or set GGTOOL_CACHE"
        )
    return data_bytes
