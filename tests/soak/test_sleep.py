"""What a sleeping server of the 27B's shape holds, over many cycles of sleep and wake."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from support.flagship import write_flagship
from support.processes import model_processes, post, server, wait_until

MAX_ASLEEP_BYTES = 500e6
SETTLING_SECONDS = 2  # in which the server frees its own tokenizer
CARD_BYTES = 12 << 30
HERE = Path(__file__).resolve().parent
BODY = {"prompt": "a", "content": "a", "n_predict": 2, "temperature": 0, "return_tokens": True}


def held(http, card):
    """Return the resident bytes of all the server's processes, their bytes of the fake card, and their number."""
    processes = [own := psutil.Process(http.process.pid), *own.children(recursive=True)]
    counts = (path for each in processes if (path := card / str(each.pid)).exists())
    return sum(each.memory_info().rss for each in processes), sum(int(p.read_bytes()) for p in counts), len(processes)


def fall_asleep(http):
    wait_until(lambda: http.get("/props").json()["is_sleeping"])


def cycle(http, path, card, n_cycles):
    """Check each sleep, and return the least that the server held awake, of the host and of the card."""
    replies, awake = [], []
    fall_asleep(http)
    for index in range(1, n_cycles + 1):
        replies.append(post(http, path, **BODY)["tokens"])
        assert model_processes(http.process)
        awake.append(held(http, card)[:2])
        fall_asleep(http)
        time.sleep(SETTLING_SECONDS)
        n_bytes, n_card_bytes, n_processes = held(http, card)
        print(f"{index}: awake {awake[-1][0] / 1e6:.0f} MB and {awake[-1][1] / 1e6:.0f} of the card;", end=" ")
        print(f"asleep {n_bytes / 1e6:.1f} MB and {n_card_bytes} of the card")
        assert n_bytes < MAX_ASLEEP_BYTES and (n_card_bytes, n_processes) == (0, 1) and replies[-1] == replies[0]
    return [min(sizes) for sizes in zip(*awake, strict=True)]


def test_on_the_cpu_it_frees_the_models_memory_and_wakes_to_the_same_reply(tmp_path, scaled):
    model = write_flagship(tmp_path / "model.gguf", n_layers=4 * min(16, scaled(16)))
    try:
        with server("-m", model, "--sleep-idle-seconds", 0.5, "--backend", "cpu", "-t", 1, "-c", 32768) as http:
            assert cycle(http, "/completion", tmp_path, scaled(50))[0] > 2 * MAX_ASLEEP_BYTES
    finally:
        model.unlink()


def test_on_a_fake_card_it_frees_the_card_and_survives_a_wake_that_finds_it_full(tmp_path, scaled):
    """The model is a sparse file, whose vocabulary has as many tokens and merges as the real one."""
    script = "import pathlib, sys, traffic.model as m; m.write_model(pathlib.Path(sys.argv[1]), 64)"
    model = tmp_path / "model.gguf"
    subprocess.run([sys.executable, "-c", script, model], cwd=HERE.parents[1] / "benchmarks", check=True)
    (tmp_path / "size").write_text(str(CARD_BYTES))
    env = os.environ | {"FAKE_CARD": str(tmp_path), "PYTHONPATH": f"{HERE / 'fake_card'}{os.pathsep}{HERE.parent}"}
    flags = ("--recipe", "12gb-262k", "--backend", "cuda", "--repack-cache", "off", "--sleep-idle-seconds", 0.5)
    with server("-m", model, *flags, env=env) as http:
        assert cycle(http, "/tokenize", tmp_path, scaled(10))[1] > CARD_BYTES / 2
        (tmp_path / "size").write_text(str(CARD_BYTES // 3))
        refusal = http.post("/tokenize", json=BODY)
        assert refusal.status_code == 503 and "GiB" in refusal.text
        (tmp_path / "size").write_text(str(CARD_BYTES))
        assert post(http, "/tokenize", **BODY)["tokens"]
