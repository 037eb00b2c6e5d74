"""One step of `train-head`'s fitting, on a model's shapes, with its peak memory beside the plan.

    python benchmarks/flagship.py 27b.gguf --layers 4 && python benchmarks/training_step.py 27b.gguf [--memory GIB]

A head's size does not depend on the trunk's layers. The replies are random, and as long as the plan allows. Every
draft is taken as right, so that all three draft steps run at full width. It exits 1 if the plan is exceeded.
"""

import argparse
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from ggtool import system
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.progress import format_gib
from ggtool.training.collecting import REPLY_TOKENS
from ggtool.training.replies import Rows, row_type


def random_replies(width: int, n_vocab: int, n_anchors: int, n_rows: int) -> list[Rows]:
    rng, n_replies, replies = np.random.default_rng(0), -(-n_anchors // REPLY_TOKENS), []
    for _ in range(n_replies):
        rows = np.zeros(n_rows // n_replies, row_type(width))
        rows["position"], rows["hidden"] = range(len(rows)), rng.standard_normal(rows["hidden"].shape)
        rows["token"], rows["likely"] = (rng.integers(n_vocab, size=rows[key].shape) for key in ("token", "likely"))
        rows["likely"][: len(rows) - n_anchors // n_replies] = -1
        replies.append(rows)
    return replies


def watch_memory(peak: list[int]) -> None:
    process = psutil.Process()
    while True:
        peak[0] = max(peak[0], process.memory_info().rss)
        time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", type=float, help="GiB of main memory to plan for. Default: what is free")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    import torch

    from ggtool.training.fitting.budget import FreeMemory, plan_fitting
    from ggtool.training.fitting.head_weights import fit_projection, new_network
    from ggtool.training.fitting.objective import Batch, Loss, backpropagate, count_agreements, shortlist
    from ggtool.training.fitting.optimizer import Optimizer
    from ggtool.training.fitting.tables import Tables
    from ggtool.training.runtime import torch_runtime

    system.use_cores(options.threads)
    trunk, memory, peak = read_gguf(options.model), FreeMemory.found(EngineSettings()), [0]
    plan = plan_fitting(
        trunk, 1024 + REPLY_TOKENS, FreeMemory(int(options.memory * 2**30)) if options.memory else memory
    )
    print(plan.device, plan.size, {item: format_gib(n_bytes) for item, n_bytes in plan.items.items()}, flush=True)
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()

    def report(stage: str) -> None:
        print(
            f"{stage}: {format_gib(peak[0])} resident at most, after {time.process_time():.0f} CPU-seconds", flush=True
        )

    follow = Batch.follow
    with (
        torch_runtime(),
        mock.patch.object(Batch, "follow", lambda b, d, _, tables: follow(b, d, b.tokens.roll(-1)[d.rows], tables)),
    ):
        device = torch.device(plan.device)
        network, tables = new_network(trunk, (), device), Tables.of(trunk, device)
        arch, optimizer = network.arch, Optimizer(network.weights, network.arch.width)
        batch = Batch.of(random_replies(arch.width, arch.n_vocab, plan.size.n_anchors, plan.size.n_rows), device)
        report("loading")
        fit_projection(network, tables, [batch])
        report("the first guess")
        loss = backpropagate(network, tables, batch, shortlist(batch, arch.n_vocab, torch.Generator()), Loss(True, 1))
        report(f"gradients, of a loss of {loss:.2f}")
        optimizer.step(1e-5, 1)
        report("the optimizer")
        count_agreements(network, tables, batch)
        report(f"a check over all {arch.n_vocab:,} tokens")
        used = torch.cuda.max_memory_reserved() if plan.device != "cpu" else peak[0]
    print(f"peak {format_gib(used)} of a planned {format_gib(plan.device_bytes)}")
    sys.exit(used > plan.device_bytes)


if __name__ == "__main__":
    main()
