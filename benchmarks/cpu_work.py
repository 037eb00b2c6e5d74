"""What `cpu.py` asks of each engine."""

from dataclasses import dataclass

# A deep cache is these first positions, repeated: reading 16,384 tokens would take llama.cpp ten minutes.
SHALLOW_POSITIONS = 64
Timing = dict[str, float]  # in seconds, unless the key names another unit


@dataclass(frozen=True)
class Work:
    """Each prompt is read from position 0, the shortest last. Steps follow that, or else `depth` positions."""

    path: str
    n_threads: int
    prompts: tuple[int, ...] = ()
    n_steps: int = 8
    widths: tuple[int, ...] = ()  # of the passes that verify a draft
    depth: int = 0
    kv_type: str = "f16"
    n_slots: int = 1  # ggtool only: with more, also time a step of one row from each
    program: str = ""  # ik_llama.cpp only: its llama-bench

    @property
    def n_positions(self) -> int:
        return max(self.depth, *self.prompts, 0) + 4 * (self.n_steps + sum(self.widths)) + 64
