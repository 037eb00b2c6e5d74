"""A real server on the grafted ternary model."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from support.files import DATA, TRUNK
from support.processes import events, ggtool, server

GOLDEN = np.load(DATA / "bonsai-tiny.npz")
PROMPT = GOLDEN["short_tokens"].tolist()
MESSAGES = [{"role": "user", "content": "Why does the river turn north at mill 19?"}]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def http(grafted):
    with server(
        "-m",
        grafted,
        "--temp",
        0,
        "-c",
        200_000,
        "--spec-type",
        "draft-mtp",
        "--spec-draft-n-max",
        3,
        "--backend",
        "cpu",
        "-a",
        "tiny",
    ) as client:
        yield client


@pytest.fixture
def sdk(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def test_status_routes(http):
    assert http.get("/health").json() == http.get("/v1/health").json() == {"status": "ok"}
    (model,) = http.get("/v1/models").json()["data"]
    assert (model["id"], model["meta"]["n_ctx_train"], model["meta"]["n_vocab"]) == ("tiny", 4096, 512)
    props = http.get("/props").json()
    assert (props["backend"], props["total_slots"], props["eos_token"]) == ("cpu", 1, "<|im_end|>")
    assert props["default_generation_settings"]["n_ctx"] == 200_000
    assert props["default_generation_settings"]["params"]["temperature"] == 0
    assert http.get("/nothing").json()["error"]["type"] == "not_found_error"
    assert http.get("/completion").status_code == 405


def test_tokenize_and_detokenize(http):
    assert post(http, "/tokenize", content="é<|im_end|>") == {"tokens": [195, 169, 508]}
    assert 508 not in post(http, "/tokenize", content="<|im_end|>", parse_special=False)["tokens"]
    pieces = post(http, "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert pieces[:2] == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}]
    assert post(http, "/detokenize", tokens=[195, 169, 508]) == {"content": "é<|im_end|>"}


def test_completion_has_the_golden_probabilities_before_any_adjustment(http):
    reply = post(
        http,
        "/completion",
        prompt=PROMPT,
        n_predict=1,
        n_probs=512,
        logit_bias=[[65, 100]],
        temperature=0.1,
        return_tokens=True,
    )
    (entry,) = reply["completion_probabilities"]
    logits = GOLDEN["short_logits"][-1]
    expected = logits - np.logaddexp.reduce(logits)
    assert (reply["tokens"], reply["content"], entry["token"], entry["bytes"]) == ([65], "A", "A", [65])
    assert entry["logprob"] == pytest.approx(expected[65], abs=0.2)
    assert max(abs(top["logprob"] - expected[top["id"]]) for top in entry["top_logprobs"]) < 0.25
    assert sum(math.exp(top["logprob"]) for top in entry["top_logprobs"]) == pytest.approx(1, abs=1e-5)
    assert reply["timings"]["predicted_per_second"] == 0


def test_served_with_drafts_equals_served_without(http):
    body = {"prompt": PROMPT, "n_predict": 64, "n_probs": 4, "return_tokens": True}
    drafted = post(http, "/completion", **body)
    with server("-m", TRUNK, "--backend", "cpu", "--temp", 0, "-t", 1, "-ub", 5) as plain_server:
        plain = post(plain_server, "/completion", **body)
    for field in ("tokens", "content", "completion_probabilities"):
        assert drafted[field] == plain[field]
    assert drafted["timings"]["draft_n"] > drafted["timings"]["draft_n_accepted"] > 10
    assert "draft_n" not in plain["timings"]
    assert (drafted["stop_type"], drafted["tokens_predicted"], drafted["tokens_evaluated"]) == (
        "limit",
        64,
        len(PROMPT),
    )


def test_a_streamed_completion_equals_a_whole_one_and_stops_at_a_word(http):
    text = post(http, "/completion", prompt="The river", n_predict=30)["content"]
    body = {"prompt": "The river", "n_predict": 30, "stop": [text[20:29]]}
    whole, (*chunks, last) = (
        post(http, "/completion", **body),
        events(http.post("/completion", json=body | {"stream": True})),
    )
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] == text.partition(text[20:29])[0]
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", text[20:29])
    assert not any(chunk["stop"] for chunk in chunks)
    assert post(http, "/completion", **body, response_fields=["generation_settings/n_predict"]) == {
        "generation_settings/n_predict": 30
    }


def test_chat_through_the_openai_client(http, sdk):
    options = {
        "model": "anything",
        "messages": MESSAGES,
        "max_completion_tokens": 20,
        "logprobs": True,
        "top_logprobs": 2,
    }
    reply = sdk.chat.completions.create(**options)
    (choice,) = reply.choices
    assert choice.message.content == post(http, "/completion", prompt=PROMPT, n_predict=20)["content"]
    assert (reply.model, choice.finish_reason, len(choice.logprobs.content[0].top_logprobs)) == ("tiny", "length", 2)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT), 20)

    *chunks, last = sdk.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "".join(delta.delta.content or "" for delta in deltas) == choice.message.content
    assert [entry for delta in deltas if delta.logprobs for entry in delta.logprobs.content] == choice.logprobs.content
    assert (deltas[0].delta.role, deltas[-1].finish_reason, last.choices, last.usage) == (
        "assistant",
        "length",
        [],
        reply.usage,
    )


def test_chat_ends_at_the_end_token_and_separates_a_thought(http):
    *_, last, done = events(http.post(CHAT, json={"messages": MESSAGES, "logit_bias": {"508": 100}, "stream": True}))
    assert (last["choices"][0]["finish_reason"], last["timings"]["predicted_n"], done) == ("stop", 1, "[DONE]")
    # Each bias wins once, and the penalty then takes it away.
    script = {
        "logit_bias": {"510": 90, "1": 80, "511": 70, "2": 60, "508": 50},
        "presence_penalty": 100,
        "repeat_last_n": 4,
    }
    message = post(http, CHAT, messages=MESSAGES, **script)["choices"][0]["message"]
    assert message == {"role": "assistant", "reasoning_content": "\x01", "content": "\x02"}


def test_concurrent_clients_each_get_their_own_reply(http):
    def ask(seed):
        return post(http, "/completion", prompt=PROMPT, n_predict=16, temperature=1, seed=seed)["content"]

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, range(6)))
    assert replies == list(map(ask, range(6))) and len(set(replies)) > 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_slot(http, stream):
    body = json.dumps({"prompt": "a", "ignore_eos": True, "stream": stream}).encode()  # 200,000 tokens
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(
            b"POST /completion HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        assert http.get("/health").status_code == 200
    assert post(http, "/completion", prompt="b", n_predict=2)["tokens_predicted"] == 2


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/completion", b"{broken", "body"),
        ("/completion", b"[" * 100_000, "body"),
        ("/completion", b'{"prompt": "\\ud800"}', "body"),
        ("/completion", b'{"prompt": "a", "temperature": NaN}', "temperature"),
        ("/completion", {}, "prompt"),
        ("/completion", {"prompt": ""}, "prompt"),
        ("/completion", {"prompt": [1, 512]}, "prompt"),
        ("/completion", {"prompt": [1, 10**30]}, "prompt"),
        ("/completion", {"prompt": [1, 2.5]}, "prompt.1"),
        ("/completion", {"prompt": "a", "temperature": "hot"}, "temperature"),
        ("/completion", {"prompt": "a", "top_p": 2}, "top_p"),
        ("/completion", {"prompt": "a", "n_predict": True}, "n_predict"),
        ("/completion", {"prompt": "a", "n_probs": -1}, "n_probs"),
        ("/completion", {"prompt": "a", "stop": [1]}, "stop.0"),
        ("/completion", {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias"),
        ("/completion", {"prompt": "a", "logit_bias": [[token, False] for token in range(512)]}, "logit_bias"),
        ("/completion", {"prompt": "a", "grammar": "root ::= 'a'"}, "grammar"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        (CHAT, {"messages": MESSAGES, "n": 2}, "n"),
        (CHAT, {"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"messages": MESSAGES, "response_format": {"type": "json_object"}}, "response_format"),
        ("/tokenize", {"content": 5}, "content"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_a_400_that_names_its_field(http, path, body, field):
    response = http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert error["message"].startswith(f"{field}: ")


def test_limits_are_refused_before_any_stream(http):
    response = http.post("/completion", json={"prompt": [1] * 200_000, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (200_000, 200_000)
    assert http.post("/tokenize", content=bytes(33 << 20)).status_code == 413


def test_a_port_in_use_is_one_line(http):
    result = ggtool("serve", "-m", TRUNK, "--port", http.base_url.port, expect=1)
    assert result.stderr.startswith("error: cannot listen on 127.0.0.1") and result.stderr.count("\n") == 1
