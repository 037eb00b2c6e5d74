"""What writing the prompt cache to disk costs decode, and what reading it saves, on layers of the 27B's shape.

    python benchmarks/disk_cache.py

Two engines, one with the disk cache, take turns to carry on a conversation. Each reply starts as the last one ends, so
its time includes copying that one's checkpoint, and the writer runs beside it.
"""

import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from synthetic import parser_for, synthetic_file

from ggtool.engine.engine import Engine
from ggtool.engine.request import Done, Event, Failed, Request, Token
from ggtool.engine.settings import Sampling
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

GREEDY = Sampling(temperature=0, ignore_eos=True)
TIMED_REPLIES = 3  # in each turn, after one that has no write beside it


def reply(engine: Engine, tokens: list[int], n_reply: int) -> float:
    """Extends `tokens`, and returns the seconds. It steps as a server does: `generate` waits for the writer."""
    times = [time.perf_counter()]

    def take(event: Event) -> None:
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Token):
            tokens.append(event.id)
            times.append(time.perf_counter())

    job = engine.submit(Request(tokens.copy(), GREEDY, n_reply), take)
    while not job.is_over:
        engine.step()
    return times[-1] - times[0]


def first_token(engine: Engine, prompt: list[int]) -> str:
    start = time.perf_counter()
    done = next(event for event in engine.generate(Request(prompt, GREEDY, 1)) if isinstance(event, Done))
    return f"{time.perf_counter() - start:.2f} s with {done.timings.n_cached} of {len(prompt)} tokens reused"


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(layers=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=260, help="tokens")
    parser.add_argument("--reply", type=int, default=64, help="tokens; a longer reply dilutes the cost")
    parser.add_argument("--turns", type=int, default=5, help=f"of each engine, with {TIMED_REPLIES} timed replies each")
    options = parser.parse_args()
    path, prompt = synthetic_file(options, "PTQ1_0"), random.Random(0).choices(range(1000), k=options.prompt)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.environ["GGTOOL_CACHE"] = folder
        plain = Settings(
            str(path), repack_cache="off", backend="cpu", threads=options.threads, spec_type="none", cache_ram=0
        )
        sides = {"without": plain, "with the cache": replace(plain, cache_disk=8 << 30)}
        engines = {side: load_model(resolve(settings)).engine for side, settings in sides.items()}
        conversations = {side: prompt.copy() for side in sides}
        seconds: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(options.turns):
            for side, engine in engines.items():
                _, *timed = [reply(engine, conversations[side], options.reply) for _ in range(1 + TIMED_REPLIES)]
                engine.flush()
                seconds[side] += timed
                print(side, *(f"{each:.3f} s" for each in timed), flush=True)
        off, on = map(median, seconds.values())
        print(f"the median reply: {off:.2f} s without, {on:.2f} s with the cache, ratio {on / off:.3f}")
        n_checkpoints = 1 + options.turns * (1 + TIMED_REPLIES)
        n_bytes = sum(path.stat().st_size for path in Path(folder).glob("prompts/*/*"))
        print(f"stored: {n_bytes / n_checkpoints / 1e6:.0f} MB for the prompt and for each reply")
        for side, settings in sides.items():
            print(f"first token of a new engine, {side}: {first_token(load_model(resolve(settings)).engine, prompt)}")


if __name__ == "__main__":
    main()
