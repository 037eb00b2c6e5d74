"""Requests over every API that alternate between the two tiny models, under `--models-max 1`."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from support.files import DATA
from support.mixed_requests import ask, make_case
from support.processes import model_processes, server

MODELS = ("bonsai-tiny", "qwen35-tiny-mtp")
FLAGS = ("--backend", "cpu", "-t", 1, "--temp", 0)
N_CLIENTS = 4


def replies_alone(name, cases):
    with server("-m", DATA / f"{name}.gguf", *FLAGS) as http:
        return [ask(http, case, []) for case in cases]


def test_each_request_gets_its_own_models_reply_and_only_one_is_ever_loaded(tmp_path, scaled):
    cases = [
        (path, body | {"model": MODELS[n % 2]}) for n, (path, body) in enumerate(map(make_case, range(scaled(100))))
    ]
    outcomes, loaded = [], []
    for name in MODELS:
        shutil.copy(DATA / f"{name}.gguf", tmp_path)
    with server("--models-dir", tmp_path, "--models-max", 1, *FLAGS) as http, ThreadPoolExecutor(N_CLIENTS) as pool:
        futures = [pool.submit(ask, http, case, outcomes) for case in cases]
        while not all(future.done() for future in futures):
            loaded.append({child.pid for child in model_processes(http.process)})
            time.sleep(0.05)
    print(f"{len(cases)} requests in {len(set().union(*loaded))} loads")
    assert set(outcomes) == {"answered"} and max(map(len, loaded)) == 1
    alone = [replies_alone(name, cases) for name in MODELS]
    assert [future.result() for future in futures] == [alone[n % 2][n] for n in range(len(cases))]
    assert sum(a != b for a, b in zip(*alone, strict=True)) > len(cases) / 2  # so a mix-up would show
