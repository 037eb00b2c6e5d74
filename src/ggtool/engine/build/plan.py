"""Plans a model's memory: how much it needs, where the KV cache's tiers meet, and what to change if it cannot fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ggtool import system
from ggtool.backends.base import SLOW_ITEMS, Item
from ggtool.backends.select import GPU_APIS, Target
from ggtool.engine.build.assembly import Layout, assemble, lay_out
from ggtool.engine.settings import KEPT_ROWS_BYTES, EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats import output
from ggtool.formats.gguf_read import Gguf
from ggtool.progress import format_gib
from ggtool.rounding import ceil_div

PROCESS_BYTES = 512 << 20  # an allowance for Python, the tokenizer and the libraries
_CELL_STEP = 256  # `auto` finds the boundary to this many positions
_SHORTER_DRAFTS = ((7, 7), (0, 2))  # the longest copy, and the longest other draft
_FAST_ITEMS: tuple[Item, ...] = ("weights", "head", "kv", "recurrent", "scratch", "graphs")


@dataclass(frozen=True)
class Budget:
    device_bytes: int  # what the back end computes from: VRAM, or for the CPU main memory
    host_bytes: int
    disk_bytes: int
    is_unified: bool  # the device's memory comes out of the host's
    max_region_bytes: int | None = None  # in one allocation


@dataclass(frozen=True)
class Plan:
    backend: str
    layout: Layout
    budget: Budget
    items: dict[str, int]  # device memory by use, reserve included
    host_bytes: int
    disk_bytes: int
    largest_region_bytes: int = 0
    cache_bytes: int = 0  # the most that the prompt cache may add to the host's

    @property
    def n_ctx(self) -> int:
        return self.layout.capacity.n_slots * self.layout.capacity.n_positions

    @property
    def kv_vram_cells(self) -> int:
        capacity = self.layout.capacity
        return self.n_ctx if capacity.vram_cells is None else capacity.n_slots * capacity.vram_cells

    @property
    def device_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def vram_bytes(self) -> int:
        """What the model takes of a GPU's memory. The reserve is left free."""
        return self.device_bytes - self.items["reserve"] if self.backend in GPU_APIS else 0

    @property
    def image_encoder(self) -> Literal["device", "host"] | None:
        """Where images are encoded: on a GPU, or by the CPU."""
        if not (encoder := self.layout.encoder):
            return None
        return "device" if self.backend in GPU_APIS and not encoder.is_apart else "host"

    @property
    def cache_types(self) -> tuple[str, str]:
        """The types of the keys and of the values, as the flags spell them."""
        return self.layout.capacity.key_type.name.lower(), self.layout.capacity.value_type.name.lower()

    def describe_cache(self) -> str:
        """Say what the KV cache gives up: its types, and the position from which a slot reads the slow tier."""
        types, boundary = (
            "the cache has {} keys and {} values".format(*self.cache_types),
            self.layout.capacity.vram_cells,
        )
        return types if boundary is None else f"{types}, and decoding slows from position {boundary:,}"

    def shortfalls(self) -> Iterator[str]:
        for place, needed, limit in (
            ("VRAM" if self.backend in GPU_APIS else "memory", self.device_bytes, self.budget.device_bytes),
            ("host memory", self.host_bytes, self.budget.host_bytes),
            ("disk", self.disk_bytes, self.budget.disk_bytes),
            ("VRAM in one buffer", self.largest_region_bytes, self.budget.max_region_bytes),
        ):
            if limit is not None and needed > limit:
                yield f"it needs {format_gib(needed)} of {place}, and has {format_gib(limit)}"

    @property
    def fits(self) -> bool:
        return not any(self.shortfalls())


class DoesNotFitError(GgtoolError):
    def __init__(self, message: str, plan: Plan) -> None:
        super().__init__(message)
        self.plan = plan  # the one that came nearest


def _vram_reserve(target: Target, settings: EngineSettings) -> int:
    """Return the VRAM to leave for kernels and a growing desktop. Windows starts paging below 1 GiB free."""
    if settings.vram_reserve_bytes is not None:
        return settings.vram_reserve_bytes
    holds_desktop = not target.reports_free_memory and settings.vram_free_bytes is None
    return 1 << 30 if system.pages_vram() or holds_desktop else 256 << 20


def _budget(target: Target, settings: EngineSettings) -> Budget:
    host_bytes = settings.ram_free_bytes or system.available_memory_bytes()
    disk_bytes = output.free_bytes(system.cache_folder())
    if not target.is_gpu:
        return Budget(host_bytes, host_bytes, disk_bytes, is_unified=True)
    info = target.device.info if target.device else None
    free_bytes = target.offered_bytes(host_bytes) if settings.vram_free_bytes is None else settings.vram_free_bytes
    device_bytes = min(limit for limit in (settings.vram_bytes, free_bytes) if limit is not None)
    return Budget(
        device_bytes, host_bytes, disk_bytes, bool(info and info.is_unified), info.max_region_bytes if info else None
    )


class _MemorySearch:
    def __init__(self, file: Gguf, draft_file: Gguf | None, target: Target, budget: Budget) -> None:
        self._file, self._draft_file, self._target, self._budget = file, draft_file, target, budget

    def _count(self, settings: EngineSettings, layout: Layout, vram_cells: int) -> Plan:
        backend = self._target.backend(only_count=True)
        boundary = backend.tier_boundary(vram_cells) if vram_cells < layout.capacity.n_positions else None
        tiered = replace(layout, capacity=replace(layout.capacity, vram_cells=boundary))
        assemble(self._file, backend, tiered)
        items: dict[str, int] = {item: backend.ledger[item] for item in _FAST_ITEMS}
        process_bytes = PROCESS_BYTES + (KEPT_ROWS_BYTES if layout.encoder else 0)
        if layout.encoder and layout.encoder.is_apart:
            process_bytes += layout.encoder.build(Target("cpu").backend(only_count=True)).backend.ledger["vision"]
        elif layout.encoder:
            items["vision"] = backend.ledger["vision"]
        slow_bytes = sum(backend.ledger[item] for item in SLOW_ITEMS)
        if not self._target.is_gpu:
            items["reserve"] = process_bytes
            return Plan(self._target.name, tiered, self._budget, items, sum(items.values()), slow_bytes)
        items["reserve"] = _vram_reserve(self._target, settings)
        host_bytes = process_bytes + slow_bytes + (sum(items.values()) if self._budget.is_unified else 0)
        return Plan(self._target.name, tiered, self._budget, items, host_bytes, 0, backend.largest_region_bytes)

    def plan(self, settings: EngineSettings) -> Plan:
        """Return the plan that comes nearest to fitting. The encoder leaves a card only if nothing fits with it."""
        plan, images = self._fullest(settings), settings.images
        if images and plan.image_encoder == "device" and not plan.fits:
            return self._fullest(replace(settings, images=replace(images, offloads=False)))
        return plan

    def _fullest(self, settings: EngineSettings) -> Plan:
        """Return the plan with the most positions in the fast tier that the budget and the settings allow."""
        layout = lay_out(self._file, settings, self._target.is_gpu, self._draft_file)
        if settings.kv_vram_cells is not None:
            return self._count(settings, layout, settings.kv_vram_cells // settings.n_slots)
        flat = self._count(settings, layout, layout.capacity.n_positions)
        if flat.device_bytes <= self._budget.device_bytes:
            return flat
        # Memory is nearly linear in the boundary, so interpolation finds it in a few counts.
        limit, fitting = self._budget.device_bytes, self._count(settings, layout, 0)
        low, high, high_bytes = 0, ceil_div(layout.capacity.n_positions, _CELL_STEP), flat.device_bytes
        while high - low > 1 and fitting.device_bytes <= limit:
            guess = low + max(1, (high - low) * (limit - fitting.device_bytes) // (high_bytes - fitting.device_bytes))
            plan = self._count(settings, layout, guess * _CELL_STEP)
            if plan.device_bytes <= limit:
                low, fitting = guess, plan
            else:
                high, high_bytes = guess, plan.device_bytes
        return fitting

    def _changes(self, settings: EngineSettings, failed: Plan) -> Iterator[tuple[str, EngineSettings]]:
        """Yield ever greater concessions, each on top of the last."""
        if settings.kv_vram_cells is not None:
            yield "--kv-vram-cells auto", (settings := replace(settings, kv_vram_cells=None))
        for kind in ("q4_0", "q3_0") if failed.layout.capacity.n_positions > 1024 else ():
            if not {settings.key_type, settings.value_type} <= {kind, "q3_0"}:
                yield f"-ctk {kind} -ctv {kind}", (settings := replace(settings, key_type=kind, value_type=kind))
        if failed.layout.prefill_rows > 128:
            yield "-ub 128", (settings := replace(settings, prefill_rows=128))
        if failed.layout.drafts:
            yield "--spec-type none", replace(settings, spec_type="none")

    def _longest_context(self, settings: EngineSettings, n_ctx: int) -> int | None:
        step = 1024 * (1 if settings.kv_unified else settings.n_slots)
        if not self.plan(replace(settings, n_ctx=step)).fits:
            return None
        longer = range(2 * step, n_ctx, step)
        return step * (1 + bisect_left(longer, True, key=lambda n: not self.plan(replace(settings, n_ctx=n)).fits))

    def advice(self, settings: EngineSettings, failed: Plan) -> str:
        """Name the fewest concessions that keep the whole context, or else the longest context that they allow."""
        flags: list[str] = []
        attempts = [("", settings)]
        for flag, changed in self._changes(settings, failed):
            flags = [*(earlier for earlier in flags if earlier.split()[0] != flag.split()[0]), flag]
            try:
                plan = self.plan(changed)
            except GgtoolError:  # heads that a quantized cache cannot hold
                break
            if plan.fits:
                shown = " ".join(flags).replace("--kv-vram-cells auto", f"--kv-vram-cells {plan.kv_vram_cells}")
                return f"it fits with {shown}"
            attempts.append((" ".join(flags) + " ", changed))
        for shown, changed in attempts:
            if n_ctx := self._longest_context(
                changed, failed.n_ctx // (settings.n_slots if settings.kv_unified else 1)
            ):
                return f"it fits with {shown}-c {n_ctx}"
        if self._target.is_gpu and not self._budget.is_unified:
            return f"no context is short enough; use a card with {format_gib(failed.device_bytes)}, or --backend cpu"
        return "no context is short enough; quantize the model further"


def _with_ever_shorter_drafts(settings: EngineSettings) -> Iterator[EngineSettings]:
    """Yield the settings with ever shorter drafts under `auto`, since those take memory."""
    yield settings
    for max_copy, max_draft in _SHORTER_DRAFTS if settings.spec_type == "auto" else ():
        asked = max_draft if settings.max_draft is None else settings.max_draft
        yield replace(settings, max_copy=min(settings.max_copy, max_copy), max_draft=min(asked, max_draft))


def closest_plan(file: Gguf, settings: EngineSettings, target: Target, draft_file: Gguf | None = None) -> Plan:
    """Return the plan for exactly these settings, which is quick. It may not fit."""
    return _MemorySearch(file, draft_file, target, _budget(target, settings)).plan(settings)


def plan_memory(file: Gguf, settings: EngineSettings, target: Target, draft_file: Gguf | None = None) -> Plan:
    """Return a plan that fits, from the file's header alone. A GPU target with no device must be told its memory."""
    search = _MemorySearch(file, draft_file, target, _budget(target, settings))
    for attempt in _with_ever_shorter_drafts(settings):
        if (plan := search.plan(attempt)).fits:
            break
    else:
        uses = ", ".join(f"{item} {format_gib(n_bytes)}" for item, n_bytes in plan.items.items() if n_bytes)
        is_host_short = plan.host_bytes > plan.budget.host_bytes and not settings.ram_free_bytes
        advice = "if the host can spare more, pass --ram-free SIZE; " * is_host_short + search.advice(attempt, plan)
        raise DoesNotFitError(
            f"{file.path.name} does not fit on {target.name} with {plan.n_ctx} positions, {plan.kv_vram_cells} of them "
            f"in the fast tier: {next(plan.shortfalls())} ({uses}); {advice}",
            plan,
        )
    # Half of what is left, since the rest of the machine needs memory too.
    spare = (plan.budget.host_bytes - plan.host_bytes) // 2
    return replace(plan, cache_bytes=spare if settings.cache_bytes is None else min(spare, settings.cache_bytes))
