"""The time that one costly request takes from the others. Run it on a quiet machine."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from support.chats import user
from support.engines import GREEDY, engine_for
from support.files import TRUNK, raw_tensor, rewrite
from support.processes import post, server

from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.formats.gguf_read import read_gguf


def test_health_answers_beside_28_mb_of_escaped_emoji(tmp_path):
    rewrite(TRUNK, tmp_path / "m.gguf")
    body = json.dumps({"model": "m", "messages": [user("🙂" * 2_333_333)]}).encode()
    with server("--models-dir", tmp_path, "--backend", "cpu", "-t", 1) as http, ThreadPoolExecutor(1) as pool:
        post(http, "/completion", model="m", prompt="a", n_predict=1)
        reply, waits = pool.submit(http.post, "/v1/chat/completions", content=body), []
        while not reply.done():
            waits.append(http.get("/health").elapsed.total_seconds())
            time.sleep(0.01)
    print(f"/health answered within {1000 * max(waits):.0f} ms, over {len(waits)} polls")
    assert "exceed_context_size_error" in reply.result().text and max(waits) < 0.1


def test_49000_biases_in_one_slot_cost_the_other_little(tmp_path):
    def widened(tensor):
        return raw_tensor("", (96 * 512, tensor.n_columns), tensor.type, b"".join(tensor.chunks()) * 96)

    def seconds_beside(*others):
        jobs = [engine.submit(request, lambda event: None) for request in (Request([97], plain, 300), *others)]
        start = time.process_time()
        while not jobs[0].is_over:
            engine.step()
        for job in jobs:
            job.cancel()
        return time.process_time() - start

    tensors = {name: widened(read_gguf(TRUNK).tensors[name]) for name in ("token_embd.weight", "output.weight")}
    engine = engine_for(rewrite(TRUNK, tmp_path / "wide.gguf", tensors=tensors), n_slots=2)
    plain = replace(GREEDY, ignore_eos=True)
    biased = Sampling(ignore_eos=True, presence_penalty=1.5, logit_bias=dict.fromkeys(range(49_000), 0.5))
    pairs = [(seconds_beside(), seconds_beside(Request([98], biased))) for _ in range(7)]
    alone, beside = map(min, zip(*pairs, strict=True))  # a run is so short that other tenants can double it
    print(f"the reply took {beside / alone:.2f} times the processor time that it takes alone")
    assert beside < 3 * alone
