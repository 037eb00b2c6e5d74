"""`--cache-disk` in a real server. tests/soak/test_disk_cache_faults.py also kills it in mid-write."""

import subprocess
from contextlib import suppress

import psutil
from support.engines import LONG
from support.processes import client_for, post, start, wait_until


def ask(http):
    reply = post(http, "/completion", model="m", prompt=LONG * 2, n_predict=24, temperature=0, n_probs=3)
    timings = reply["timings"]
    return (reply["completion_probabilities"], timings["draft_n"], timings["draft_n_accepted"]), timings["prompt_n"]


def test_a_folders_model_keeps_a_prompt_through_sleep_and_does_not_outlive_a_kill(grafted, tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "m.toml").write_text(f"model = '{grafted}'\nsleep_idle_seconds = 0.1", "utf-8")
    flags = ("--recipe", "auto", "--backend", "cpu", "-t", 1, "--spec-type", "draft-mtp", "--cache-disk", "1GiB")
    flags += ("-c", 65536)  # so that the endless reply outlasts the test
    with start("serve", "--port", 0, "--models-dir", tmp_path, *flags, stderr=subprocess.PIPE) as front:
        try:
            port = next(line for line in front.stderr if line.startswith("listening on")).rpartition(":")[2]
            with client_for(int(port)) as http:
                cold, n_read = ask(http)
                wait_until(lambda: http.get("/props?model=m").json()["is_sleeping"])
                endless = {"model": "m", "prompt": "a", "ignore_eos": True, "stream": True}
                assert n_read == 2 * len(LONG) and ask(http) == (cold, 1)
                with http.stream("POST", "/completion", json=endless) as response:
                    lines = response.iter_lines()
                    next(line for line in lines if line.startswith("data: "))
                    (child,) = psutil.Process(front.pid).children()
                    front.kill()
        finally:
            front.kill()
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        log = front.stderr.read()
    assert log.count("--recipe auto chose cpu") >= 2 and "Traceback" not in log and "failed" not in log
