"""What a pass and a round of the 27B's shape ask of a card and of the host, counted without a card."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from support.flagship import write_flagship
from synthetic import seconds

from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import MAX_QUEUED_UPLOAD, Device, DeviceInfo, Launch, Recording, Source, Step, Tiers
from ggtool.backends.select import Target
from ggtool.backends.stopwatch import Stopwatch
from ggtool.engine.build.assembly import assemble
from ggtool.engine.build.plan import plan_memory
from ggtool.engine.engine import Engine
from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.formats.gguf_read import read_gguf
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.model_cards import CARDS
from ggtool.text.tokenizer import Tokenizer

N_DRAFTS = 3
N_PROMPT = 512
BATCH_ROUNDS = 250
_MOST_MINOR_LAUNCHES = 30  # of any program but the trunk's


class CountingDevice(Device):
    """An sm_89 card that runs nothing. Its memory reads as zeros, so every draft is accepted: the most host work."""

    def __init__(self) -> None:
        self.info = DeviceInfo("cuda", "a counter", "", 80 << 30, False, 99 << 10, arch=89)
        self.stopwatch = Stopwatch()
        self.n_launches = self.n_graphs = self.n_uploads = self.n_waits = 0

    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None: ...

    def release(self) -> None: ...

    def build(self, sources: Sequence[Source]) -> None: ...

    def close(self) -> None: ...

    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        self.n_uploads += 1
        self.n_waits += len(data) > MAX_QUEUED_UPLOAD

    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        data.fill(0)
        self.wait()

    def download_later(self, region: Region, data: NDArray[np.uint8]) -> Callable[[], object]:
        """A wait does not count if the card has the trunk's pass to go on with."""
        data.fill(0)
        n_before = self.n_launches
        return lambda: self.n_launches > n_before + _MOST_MINOR_LAUNCHES or self.wait()

    def wait(self) -> None:
        self.n_waits += 1

    def record(self, steps: Sequence[Step]) -> Recording:
        n_launches = sum(isinstance(step, Launch) for step in steps)

        def play() -> None:
            self.n_launches += n_launches
            self.n_graphs += 1

        return Recording(play, lambda: None)


class _WithoutWeights(GpuBackend):
    def _load_rows(self, *_: object) -> None:
        """Nothing would multiply by them."""


def recipe_sampling(recipe: str) -> Sampling:
    return Sampling(**CARDS[resolve_settings(recipe, {}).fallback_card].sampling)


def counting_engine(folder: Path, recipe: str, n_layers: int, spec_type: str = "draft-mtp") -> Engine:
    folder.mkdir(parents=True, exist_ok=True)
    path = write_flagship(folder / f"sparse-{n_layers}-mtp.gguf", n_layers=n_layers, part="both", content="sparse")
    file, device = read_gguf(path), CountingDevice()
    settings = replace(resolve_settings(recipe, {}).engine(), spec_type=spec_type, max_draft=N_DRAFTS, cache_bytes=0)
    plan, backend = plan_memory(file, settings, Target("cuda", device)), _WithoutWeights("cuda", device)
    models = assemble(file, backend, plan.layout)
    backend.load()
    engine = Engine(models, Tokenizer(file.metadata), plan, settings)
    path.unlink()
    return engine


def count(folder: Path, recipe: str, n_layers: int, n_batches: int = 20) -> dict[str, float]:
    """The host's time is of whole engine steps, from drafting to the text of the last token.

    It is the lowest of the batches' medians, since other tenants can halve a shared core's speed for seconds.
    """
    engine = counting_engine(folder, recipe, n_layers)
    device, sampling = engine.backend.device, recipe_sampling(recipe)
    device.n_launches = 0
    engine.trunk.run([Span(0, N_PROMPT, [1], n_outputs=1)], [Rule()])
    n_launches = device.n_launches

    job = engine.submit(Request(list(range(N_PROMPT)), sampling), lambda _: None)
    while job.timings.n_rounds < 10:
        engine.step()
    device.n_graphs = device.n_uploads = device.n_waits = job.timings.n_drafted = 0
    medians = [statistics.median(seconds(engine.step) for _ in range(BATCH_ROUNDS)) for _ in range(n_batches)]
    n_rounds = n_batches * BATCH_ROUNDS
    return {
        "launches_per_pass": n_launches,
        "waits_per_round": device.n_waits / n_rounds,
        "host_us_per_round": round(1e6 * min(medians), 1),
        "host_us_in_slowest_batch": round(1e6 * max(medians), 1),
        "graphs_per_round": device.n_graphs / n_rounds,
        "uploads_per_round": device.n_uploads / n_rounds,
        "drafts_per_round": job.timings.n_drafted / n_rounds,
    }
