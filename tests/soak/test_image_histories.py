"""Histories full of images, and what they and other costly requests do to a plain one. Run it on a quiet machine."""

import json
import random
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.client import HTTPResponse
from itertools import pairwise

import numpy as np
import psutil
import pytest
from PIL import Image
from support.chats import user
from support.files import ENCODER, TRUNK
from support.images import data_url, noise, saved
from support.processes import model_processes, post, server, wait_until

CHAT = "/v1/chat/completions"
FLAGS = ("-m", TRUNK, "--mmproj", ENCODER, "--backend", "cpu", "-t", 1, "--spec-type", "none")
# It lasts a few chunks of a prompt, as a real reply does: the tiny model writes 300 tokens in the time of one.
PLAIN = {"prompt": "a", "n_predict": 1000, "ignore_eos": True, "temperature": 0}
CAP_BYTES = 3 << 30


def part(file):
    return {"type": "image_url", "image_url": data_url(file) if isinstance(file, bytes) else file}


def history(files, text="Go on.", **options):
    """Return the body of an agent's turn, in which each file is a tool's result."""
    messages = [user("Look.")]
    for index, file in enumerate(files):
        call = {"id": str(index), "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": str(index), "content": [part(file)]}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    return {"messages": [*messages, user(text)], "max_tokens": 2} | options


@cache
def flat(kind, size=(8000, 8000)):
    """Return a small file of many pixels. Bytes added at its end make it one that the server has not seen."""
    return saved(Image.new("RGB", size, "teal"), kind, lossless=True, method=0, quality=0 if kind == "WEBP" else 90)


@contextmanager
def sending(http, body, share=1.0):
    """Send that share of a request and yield its connection. The client leaves at the end of the block."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=120) as connection:
        connection.sendall(head + data[: round(share * len(data))])
        yield connection


def seconds_of(http, body=PLAIN):
    start = time.perf_counter()
    post(http, "/completion", **body)
    return time.perf_counter() - start


def family(http):
    return [parent := psutil.Process(http.process.pid), *parent.children(recursive=True)]


@contextmanager
def capped_server(*flags, cap_bytes=CAP_BYTES):
    """Yield a server each of whose processes has that much address space. Together they must keep to CAP_BYTES."""

    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (cap_bytes, cap_bytes))

    def watch():
        peak = 0
        while not is_over.wait(0.1):
            with suppress(psutil.Error):
                peak = max(peak, sum(process.memory_info().rss for process in family(http)))
        return peak

    is_over = threading.Event()
    with (
        server(*FLAGS, *flags, preexec_fn=cap if sys.platform == "linux" else None) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        peak = pool.submit(watch)
        try:
            yield http
        finally:
            is_over.set()
    print(f"all its processes held at most {peak.result() / (1 << 30):.2f} GiB")
    assert peak.result() < CAP_BYTES


def test_random_histories_from_clients_that_leave_get_no_500_and_leave_room_for_a_plain_request(scaled):
    good = [saved(noise(seed, 200, 150), kind) for seed, kind in enumerate(["PNG", "JPEG", "GIF", "WEBP"])]
    huge = [flat("WEBP"), flat("PNG"), flat("JPEG", (8000, 6000))]
    others = [
        b"",
        b"<svg/>",
        b"<html>",
        "file:///a.png",
        "data:image/png;base64,*",
        saved(Image.new("1", (9000, 9000))),
    ]

    def random_file(rng):
        file, kind = (
            rng.choice(good),
            rng.choices(["repeated", "cut", "flipped", "large", "huge", "other"], [6, 2, 2, 1, 1, 2])[0],
        )
        at = rng.randrange(len(file))
        if kind == "huge":
            return rng.choice(huge) + rng.randbytes(rng.choice([0, 4]))
        if kind == "large":
            return file + rng.randbytes(2_300_000)
        damaged = {"cut": file[:at], "flipped": file[:at] + rng.randbytes(1) + file[at + 1 :]}
        return rng.choice(others) if kind == "other" else damaged.get(kind, file)

    def client(seed):
        rng, files, outcomes = random.Random(seed), [], []
        for _ in range(scaled(20)):
            files = [*files[: rng.choice([0, 12, 12, 12])], *(random_file(rng) for _ in range(rng.randint(1, 3)))]
            body, patience = history(files, stream=rng.random() < 0.5), rng.choice([None, None, 0, rng.random()])
            with sending(http, body, rng.random() if patience == 0 else 1) as connection:
                if patience is None:
                    (response := HTTPResponse(connection)).begin()
                    outcomes.append(response.status if b'"error"' not in response.read() else "failed")
                else:
                    time.sleep(patience)
                    outcomes.append("left")
        return outcomes

    def times():
        """Return a plain request's seconds: by the clock, and of the model's processor, which others disturb less."""
        before, seconds = sum(model.cpu_times()[:2]), seconds_of(http)
        return seconds, sum(model.cpu_times()[:2]) - before

    with capped_server("-np", 4, "-c", 32768, "--image-max-tokens", 64) as http, ThreadPoolExecutor(3) as pool:
        (model,) = model_processes(http.process)
        alone = np.mean([times() for _ in range(4)][1:], axis=0)
        clients, beside = [pool.submit(client, seed) for seed in range(3)], []
        while not all(each.done() for each in clients):
            beside.append(times() / alone)
            time.sleep(0.2)
        outcomes = Counter(outcome for each in clients for outcome in each.result())
    print(f"{dict(outcomes)}; a plain request takes {alone[0]:.3f} s alone, and {len(beside)} beside them took")
    for measure, ratios in zip(("by the clock", "in processor time"), np.transpose(beside), strict=True):
        print(f"  {measure}: {ratios.mean():.2f} times as long on average, and {ratios.max():.2f} at worst")
    assert outcomes.keys() == {200, "left"} and not [line for line in http.log if ": 500 " in line]
    assert np.mean(beside, axis=0)[0] <= 3


def test_a_server_that_has_just_started_accepts_a_window_full_of_screenshots():
    """It stops at the first report of progress: to read 250,000 tokens would take the CPU many minutes."""
    (screen := Image.new("RGB", (3840, 2160), "white")).paste(noise(0, 1000, 740))
    file = saved(screen)
    body = history([file + bytes([index]) for index in range(60)], stream=True, return_progress=True)
    with capped_server("-c", 262144, "--image-max-tokens", 4096) as http:
        for attempt in ("after the start", "again"):
            start = time.perf_counter()
            with http.stream("POST", CHAT, json=body) as response:
                assert response.status_code == 200
                chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
                n_tokens = next(chunk["prompt_progress"]["total"] for chunk in chunks if "prompt_progress" in chunk)
            print(
                f"{attempt}: {n_tokens} tokens, with files of {len(file)} bytes, in {time.perf_counter() - start:.1f} s"
            )
            assert n_tokens > 60 * 4080 and not [line for line in http.log if "placeholder" in line]


def test_others_are_served_beside_forty_requests_of_huge_images_whose_work_ends_with_their_clients():
    def is_at_rest():
        with suppress(psutil.Error):
            before = sum(sum(process.cpu_times()[:2]) for process in family(http))
            time.sleep(0.5)
            return sum(sum(process.cpu_times()[:2]) for process in family(http)) - before < 0.1

    with capped_server("-c", 65536, "--image-max-tokens", 4096) as http:
        post(http, CHAT, **history([saved(noise(0))]))
        with ExitStack() as clients:
            for client in range(40):
                clients.enter_context(sending(http, history([flat("WEBP") + bytes([client, i]) for i in range(15)])))
            time.sleep(2)
            waits = [seconds_of(http, {"prompt": "a", "n_predict": 2} | extra) for extra in ({}, {"json_schema": {}})]
        start = time.perf_counter()
        wait_until(is_at_rest)
        waits.append(time.perf_counter() - start)
    print("a plain request took {:.2f} s, and one with a grammar {:.2f} s; at rest after {:.1f} s".format(*waits))
    assert max(waits) < 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps an address space")
@pytest.mark.parametrize("cap_bytes", [2 << 30, 1 << 30])
def test_an_image_of_64_million_pixels_ends_at_most_its_own_request(cap_bytes):
    with capped_server("--image-max-tokens", 64, cap_bytes=cap_bytes) as http:
        reply = http.post(CHAT, json={"messages": [user([part(flat("WEBP"))])], "max_tokens": 1})
        print(reply.status_code, reply.json().get("error", {}).get("message", ""))
        assert reply.status_code in (200, 400) and post(http, CHAT, **history([flat("WEBP")]))["choices"]


def arrival_times(http, n_predict=-1):
    """Yield the time at which each event of a streamed reply arrives."""
    with http.stream("POST", "/completion", json=PLAIN | {"n_predict": n_predict, "stream": True}) as response:
        for _ in filter(None, response.iter_lines()):
            yield time.perf_counter()


def test_a_reply_keeps_its_pace_beside_a_photo_of_48_million_pixels():
    """The baseline is a second reply with no photo, timed over the same positions, since a reply slows as it grows.

    The limit on pauses allows for a stream's normal bursts, which come a tenth of a second apart.
    """
    photo = {"messages": [user([part(flat("JPEG", (8000, 6000)))])], "max_tokens": 1}
    with capped_server("-np", 2, "-c", 131072, "--image-max-tokens", 64) as http, ThreadPoolExecutor(1) as pool:
        arrivals, reply = [], None
        for now in arrival_times(http):
            arrivals.append(now)
            if reply is None and now > arrivals[0] + 1:
                n_before, reply = len(arrivals), pool.submit(post, http, CHAT, **photo)
            if reply and reply.done():
                break
        assert reply.result()["usage"]["prompt_tokens"] > 60
        runs = list(arrival_times(http, len(arrivals)))[n_before:], arrivals[n_before:]
    alone, beside = ((len(run) - 1) / (run[-1] - run[0]) for run in runs)
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    print(f"{alone:.0f} tokens/s alone and {beside:.0f} beside it; the longest pause was {pause:.2f} s")
    assert pause < 0.5 and beside > alone / 2
