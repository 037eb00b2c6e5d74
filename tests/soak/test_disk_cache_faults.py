"""A real server's replies after what can befall its prompt cache on disk.

Each reply's tokens, log-probabilities and draft counts must be those of a cold run.
"""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from support.files import DATA
from support.processes import client_for, post, start, wait_until

from ggtool.formats.gguf_read import read_gguf

FLAGS = ("--backend", "cpu", "-t", "1", "--spec-type", "draft-mtp", "--sleep-idle-seconds", "2")
PROMPT = random.Random(0).choices(range(32, 127), k=3000)


def ask(http, prompt=PROMPT):
    """Return all that must not change, and the number of tokens reused."""
    reply = post(http, "/completion", prompt=prompt, n_predict=24, temperature=0, n_probs=3, ignore_eos=True)
    timings = reply["timings"]
    return (reply["completion_probabilities"], timings["draft_n"], timings["draft_n_accepted"]), timings["cache_n"]


def processes_of(http):
    return [*(own := psutil.Process(http.process.pid)).children(recursive=True), own]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def doomed_server(model, budget="1GiB"):
    with start("serve", "-m", model, "--port", 0, "--cache-disk", budget, *FLAGS, stderr=subprocess.PIPE) as process:
        port = next(line for line in process.stderr if line.startswith("listening on")).rpartition(":")[2]
        with client_for(int(port)) as http:
            http.process = process
            try:
                yield http
            finally:
                kill(processes_of(http) if process.poll() is None else [])


def cold_reply(model):
    with doomed_server(model, "0") as http:
        return ask(http)[0]


def reply_and_sleep(model):
    with doomed_server(model) as http:
        outcome = ask(http)
        wait_until(lambda: http.get("/props").json()["is_sleeping"])
    return outcome


def flip_a_byte(path, offset):
    """Keep the file's size and time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    shutil.copy(DATA / "qwen35-tiny-mtp.gguf", path := tmp_path / "model.gguf")
    return path


@pytest.fixture
def expected(model):
    """The cold reply, whose prompt is then in the cache."""
    cold = cold_reply(model)
    assert reply_and_sleep(model) == (cold, 0)
    return cold


def test_a_kill_after_sleep_loses_nothing(model, expected):
    reply, n_reused = reply_and_sleep(model)
    assert reply == expected and n_reused >= 0.95 * len(PROMPT)


def test_a_kill_in_mid_write_changes_no_reply(model, expected, scaled):
    rng, unfinished, n_cut = random.Random(0), model.parent / "prompts/unfinished", 0
    for _ in range(20 * scaled(10)):
        shutil.rmtree(unfinished.parent)
        with doomed_server(model) as http, ThreadPoolExecutor(1) as pool:
            ask(http, PROMPT[:8])
            processes, reply, n_spared, was_writing = (
                processes_of(http),
                pool.submit(ask, http),
                rng.randrange(4),
                False,
            )
            while n_spared >= 0 and not reply.done():
                is_writing = unfinished.exists()
                n_spared, was_writing = n_spared - (is_writing and not was_writing), is_writing
            kill(processes)
        n_cut += unfinished.exists()
        assert reply_and_sleep(model)[0] == expected
        if n_cut == scaled(10):
            return
    pytest.fail(f"only {n_cut} kills cut a write short")


def test_flipped_bytes_change_no_reply(model, expected, scaled):
    rng = random.Random(0)
    for _ in range(scaled(10)):
        for path in rng.sample(sorted(model.parent.glob("prompts/*/*.p*")), 2):
            flip_a_byte(path, rng.randrange(path.stat().st_size))
        assert reply_and_sleep(model)[0] == expected


def test_a_model_that_is_altered_in_place_reuses_nothing(model, expected):
    tensor = read_gguf(model).tensors["blk.0.ffn_down.weight"]
    flip_a_byte(model, tensor.offset + tensor.row_bytes + 2)
    assert (altered := cold_reply(model)) != expected
    assert reply_and_sleep(model) == (altered, 0)
