"""`ggtool batch -np 4` as a real process: whole, killed, under a server that restarts, and at ten times the lines."""

import json
import random
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
from support.chats import user
from support.files import TRUNK
from support.processes import post, server, start, wait_until

MODEL = (TRUNK, "--backend", "cpu", "-t", 1, "-c", 4096)
WORDS = ("river", "mill", "north", "één", "19", "the", "of", "?")
N_LINES = 200  # at any --soak-scale, since a shorter batch ends before its prompt cache has filled
MAX_GROWTH = 1.05  # of the peak memory, which leaves room for the allocator's own noise


def request_for(number):
    rng = random.Random(number)
    sampling = {"temperature": rng.choice([0, 1.2]), "seed": number, "max_tokens": rng.randrange(2, 40)}
    return {"id": f"p{number}", "prompt": " ".join(rng.choices(WORDS, k=rng.randrange(1, 60))), **sampling}


def write_prompts(folder, n_lines):
    path = folder / f"{n_lines}.jsonl"
    path.write_text("".join(json.dumps(request_for(number)) + "\n" for number in range(n_lines)))
    return path


def essence(answer):
    text = answer["content"], answer.get("reasoning_content", "")
    return answer["id"], text, answer["finish_reason"], answer["usage"]["completion_tokens"]


def answers_in(path):
    return [essence(json.loads(line)) for line in path.read_text().splitlines()]


def batch(where, prompts, answers):
    return start("batch", *where, "-np", 4, "-i", prompts, "-o", answers, stderr=subprocess.DEVNULL)


def wait_for_lines(path, n_lines):
    wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") >= n_lines)


def wait_for_replies(http, n_replies):
    """Go by the server's log. While a refused line waits to be retried, the output stands still and then jumps."""
    wait_until(lambda: sum("; reply: " in line for line in http.log) >= n_replies)


@pytest.fixture(scope="module")
def http():
    with server(*MODEL, "-np", 4) as client:
        yield client


@pytest.fixture(params=["local", "url"])
def where(request, http):
    return MODEL if request.param == "local" else ("--url", http.base_url)


@pytest.fixture
def alone(http):
    """The answer to each line when it is the server's only request, and is read afresh."""

    def ask(request):
        reply = post(http, "/v1/chat/completions", **request, messages=[user(request["prompt"])], cache_prompt=False)
        return essence(reply | reply["choices"][0] | reply["choices"][0]["message"] | {"id": request["id"]})

    answers = [ask(request_for(number)) for number in range(N_LINES)]
    assert len({text for _, text, *_ in answers}) > len(answers) / 2  # so a mix-up would show
    return answers


def test_each_line_gets_its_own_answer_and_does_after_two_kills(where, alone, tmp_path):
    prompts, whole, killed = write_prompts(tmp_path, len(alone)), tmp_path / "whole", tmp_path / "killed"
    assert batch(where, prompts, whole).wait() == 0 and answers_in(whole) == alone
    for share in (0.2, 0.6):
        with batch(where, prompts, killed) as process:
            wait_for_lines(killed, share * len(alone))
            process.kill()
        print(f"killed at {(n_lines := len(killed.read_bytes().splitlines()))} of {len(alone)} lines")
        assert n_lines < len(alone)
    assert batch(where, prompts, killed).wait() == 0 and answers_in(killed) == alone


def test_a_server_that_is_full_unloads_and_restarts_costs_no_line(alone, tmp_path):
    prompts, answers = write_prompts(tmp_path, len(alone)), tmp_path / "answers"
    flags = (*MODEL, "-np", 2, "--max-queue", 0, "--drain-timeout", 0)
    with server(*flags) as first:
        process = batch(("--url", first.base_url), prompts, answers)
        wait_for_replies(first, 0.1 * len(alone))
        post(first, "/models/unload?force=1")
        wait_for_replies(first, 0.3 * len(alone))
    assert process.poll() is None and any("the queue of 0 is full" in line for line in first.log)
    with server(*flags, "--port", first.base_url.port):
        assert process.wait() == 0 and answers_in(answers) == alone


def peak_bytes(process):
    watched, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, watched.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


def test_memory_is_flat_at_ten_times_the_lines(where, tmp_path):
    sizes = (N_LINES, 10 * N_LINES)
    small, large = (peak_bytes(batch(where, write_prompts(tmp_path, n), tmp_path / f"{n}.out")) for n in sizes)
    print(f"{small / 1e6:.1f} MB at {sizes[0]} lines, and {large / 1e6:.1f} MB at {sizes[1]}")
    assert len(answers_in(tmp_path / f"{sizes[1]}.out")) == sizes[1] and large < MAX_GROWTH * small
