"""A real server on the grafted ternary model."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.files import DATA, TRUNK
from support.processes import events, ggtool, post, server, status_for_a_claim

GOLDEN = np.load(DATA / "bonsai-tiny.npz")
PROMPT = GOLDEN["short_tokens"].tolist()
MESSAGES = [{"role": "user", "content": "Why does the river turn north at mill 19?"}]
CHAT, CLAUDE, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOOL = {"type": "function", "function": {"name": "f"}}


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
        "--metrics",
    ) as client:
        yield client


def test_the_status_routes_describe_the_model_and_its_settings(http):
    assert http.get("/health").json() == http.get("/v1/health").json() == {"status": "ok"}
    (model,) = http.get("/v1/models").json()["data"]
    assert (model["id"], model["meta"]["n_ctx_train"], model["meta"]["n_vocab"]) == ("tiny", 4096, 512)
    props = http.get("/props").json()
    assert (props["backend"], props["total_slots"], props["eos_token"]) == ("cpu", 1, "<|im_end|>")
    assert props["default_generation_settings"]["n_ctx"] == 200_000
    assert props["default_generation_settings"]["params"]["temperature"] == 0
    assert http.get("/nothing").json()["error"]["type"] == "not_found_error"
    assert http.get("/completion").status_code == 405


def test_text_becomes_tokens_and_comes_back(http):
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


@pytest.fixture(scope="module")
def undrafted():
    with server("-m", TRUNK, "--backend", "cpu", "--temp", 0, "-t", 1, "-ub", 5, "--spec-type", "none") as client:
        yield client


SHAPE = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 20}, "b": {"type": "boolean"}}}
SHAPE |= {"required": ["a", "b"], "additionalProperties": False}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "body",
    [
        {"grammar": 'root ::= [a-z ]{30} "."'},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SHAPE}}},
        {"tools": [{"function": {"name": "f", "parameters": SHAPE}}], "tool_choice": {"type": "function", "name": "f"}},
    ],
    ids=["grammar", "schema", "tool"],
)
def test_drafts_run_under_a_grammar_and_change_nothing(http, undrafted, body, temperature):
    drafted, plain = (
        post(to, CHAT, messages=MESSAGES, temperature=temperature, seed=3, **body) for to in (http, undrafted)
    )
    texts = [
        message["content"] or message["tool_calls"][0]["function"]["arguments"]
        for message in (drafted["choices"][0]["message"], plain["choices"][0]["message"])
    ]
    assert texts[0] == texts[1] and drafted["timings"]["draft_n_accepted"] > 0
    assert re.fullmatch(r"[a-z ]{30}\.", texts[0]) if "grammar" in body else list(json.loads(texts[0])) == ["a", "b"]


def test_served_with_drafts_equals_served_without(http, undrafted):
    body = {"prompt": PROMPT, "n_predict": 64, "n_probs": 4, "return_tokens": True}
    drafted, plain = post(http, "/completion", **body), post(undrafted, "/completion", **body)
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


def test_the_openai_client_reads_a_chat_reply(http, sdk):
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
    assert (deltas[0].delta.role, deltas[-1].finish_reason, last.choices) == ("assistant", "length", [])
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(PROMPT), 20)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of the whole route
def test_text_completions_through_the_openai_client(http, sdk):
    text = post(http, "/completion", prompt="The river", n_predict=12)["content"]
    options = {"model": "any", "prompt": ["The river"], "max_tokens": 12}
    reply = sdk.completions.create(**options, logprobs=2)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 12)
    assert choice.logprobs.token_logprobs == [entry["logprob"] for entry in choice.logprobs.content]
    assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]
    # The SDK's type for a chunk demands a finish reason, which OpenAI's own chunks lack too.
    *chunks, last, done = events(http.post("/v1/completions", json=options | {"echo": True, "stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "The river" + text
    assert (last["choices"][0]["finish_reason"], last["usage"]["completion_tokens"], done) == ("length", 12, "[DONE]")


def test_an_echoed_prompt_is_scored_whole_or_in_a_stream(http):
    prompts = [list("é river".encode()), [97]]
    options = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 3, "n": 2}
    choices = post(http, "/v1/completions", **options)["choices"]
    assert choices[0] | {"index": 1} == choices[1]
    *chunks, _ = events(http.post("/v1/completions", json=options | {"stream": True}))
    for choice, prompt in zip(choices[::2], prompts, strict=True):
        lists, parts = choice["logprobs"], [chunk["choices"][0] for chunk in chunks]
        assert {len(entries) for entries in lists.values()} == {len(prompt) + 3}
        assert [entry["id"] for entry in lists["content"]][:-3] == prompt
        assert (lists["token_logprobs"][0], lists["top_logprobs"][0]) == (None, None)
        assert all(0 < len(top) <= 2 for top in lists["top_logprobs"][1:])
        streamed = [part["logprobs"] for part in parts if part["index"] == choice["index"] and part["logprobs"]]
        assert {name: [entry for part in streamed for entry in part[name]] for name in lists} == lists

    lists = choices[0]["logprobs"]
    assert lists["text_offset"][:9] == [0, 0, 1, 2, 3, 4, 5, 6, 7]  # the two bytes of é are a token each
    whole = [entry["id"] for entry in lists["content"]]
    reply = post(http, "/v1/completions", prompt=whole, echo=True, logprobs=0, max_tokens=0, cache_prompt=False)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == lists["token_logprobs"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(whole), 0)


def test_too_many_prompt_scores_are_refused_before_any_is_made(http):
    refusal = http.post("/v1/completions", json={"prompt": [97] * 20_000, "echo": True, "logprobs": 1024})
    assert refusal.status_code == 400 and "limit of 16777216" in refusal.text


def test_both_sdks_list_the_model(sdk, claude):
    names = [model.id for model in (*sdk.models.list(), *claude.models.list(), sdk.models.retrieve("a/b"))]
    assert names == ["tiny"] * 3


def test_a_stream_reports_progress_and_live_timings(http):
    body = {"messages": [{"role": "user", "content": "~" * 300}], "max_tokens": 3, "cache_prompt": False}
    _, *chunks, _ = events(
        http.post(CHAT, json=body | {"stream": True, "return_progress": True, "timings_per_token": True})
    )
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    counts = [report["processed"] for report in progress]
    assert len(counts) > 2 and counts == sorted(set(counts)) and progress[0]["cache"] == 0
    assert {chunk["timings"]["prompt_n"] for chunk in chunks} == set(counts)


def test_metrics_count_what_was_done(http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {sample.name.removeprefix("llamacpp:"): sample.value for family in families for sample in family.samples}

    before, timings = read(), post(http, "/completion", prompt="The mill", n_predict=9)["timings"]
    added = {name: value - before.get(name, 0) for name, value in read().items()}
    assert (added["tokens_predicted_total"], added["prompt_tokens_total"]) == (9, timings["prompt_n"])
    assert 0 < added["n_decode_total"] <= 10 and added["spec_decode_num_draft_tokens_total"] == timings["draft_n"]
    assert added["spec_decode_num_accepted_tokens_total"] == timings["draft_n_accepted"]
    assert 0 < added["spec_decode_num_drafts_total"] <= added["spec_decode_num_draft_tokens_total"]
    assert added["tokens_predicted_seconds_total"] == pytest.approx(timings["predicted_ms"] / 1000)
    assert read()["requests_processing"] == read()["requests_deferred"] == 0 < read()["predicted_tokens_seconds"]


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


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/completion", b"{broken", "body"),
        ("/completion", b"[" * 100_000, "body"),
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
        (CHAT, {"messages": MESSAGES, "n": 129}, "n"),
        (CHAT, {"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools.0.function"),
        (CHAT, {"messages": MESSAGES, "tools": [TOOL, TOOL]}, "tools.1.function"),
        (CHAT, {"messages": MESSAGES, "tools": [{"function": {"name": "a>\nb"}}]}, "tools.0.function"),
        (CHAT, {"messages": MESSAGES, "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": MESSAGES, "tool_choice": "sometimes"}, "tool_choice"),
        (
            CHAT,
            {"messages": MESSAGES, "tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}},
            "tool_choice",
        ),
        (CHAT, {"messages": MESSAGES, "response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"messages": MESSAGES, "response_format": {"schema": {"type": 5}}}, "response_format"),
        (
            CHAT,
            {
                "messages": MESSAGES,
                "response_format": {"schema": {"not": {"enum": [1]}, "uniqueItems": True}, "strict": True},
            },
            "response_format",
        ),
        (CHAT, {"messages": MESSAGES, "grammar": 'root ::= "a"', "json_schema": {}}, "json_schema"),
        (CHAT, {"messages": MESSAGES, "reasoning_effort": "turbo"}, "reasoning_effort"),
        (
            CHAT,
            {"messages": MESSAGES, "chat_template_kwargs": {"enable_thinking": "no"}},
            "chat_template_kwargs.enable_thinking",
        ),
        (CHAT, {"messages": MESSAGES, "modalities": ["audio"]}, "modalities.0"),
        (CHAT, {"messages": MESSAGES, "id_slot": -2}, "id_slot"),
        (CLAUDE, {"messages": MESSAGES, "thinking": {"type": "deep"}}, "thinking.type"),
        (CLAUDE, {"messages": MESSAGES, "tools": [{"name": "f"}]}, "tools.0.input_schema"),
        (CLAUDE, {"messages": MESSAGES, "tools": [{"type": "web_search_20250305"}]}, "tools.0.type"),
        (CLAUDE, {"messages": MESSAGES, "mcp_servers": [{}]}, "mcp_servers"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "input.0.type"),
        (RESPONSES, {}, "input"),
        ("/v1/completions", {"prompt": ["a"] * 129}, "prompt"),
        ("/v1/completions", {"prompt": [[1, 512]]}, "prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/completion", {"prompt": "a", "grammar": "root ::= root"}, "grammar"),
        ("/completion", {"prompt": "a", "grammar": "#" * (1 << 20 | 1)}, "grammar"),
        ("/completion", {"prompt": "a", "json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ("/completion", {"prompt": "a", "json_schema": {"$ref": "file:///a"}}, "json_schema"),
        ("/completion", {"prompt": "a", "grammar": 'root ::= "a"', "ignore_eos": True}, "logit_bias"),
        ("/slots/0?action=melt", {}, "action"),
        ("/slots/1?action=erase", {}, "id_slot"),
        ("/slots/x?action=erase", {}, "id_slot"),
        ("/completion", {"prompt": "a", "n_predict": 1.5}, "n_predict"),
        ("/completion", {"prompt": "a", "logit_bias": {"1": True}}, "logit_bias"),
        ("/completion", {"prompt": "a", "mirostat": 2}, "mirostat"),
        ("/completion", {"prompt": "a", "typical_p": 0.9}, "typical_p"),
        ("/completion", {"prompt": "a", "samplers": ["temperature", "top_k"]}, "samplers"),
        ("/completion", {"prompt": "a", "grammar": "root ::= <[512]>"}, "grammar"),
        (CLAUDE, {"messages": MESSAGES, "n": 2}, "n"),
        (CHAT, {"messages": MESSAGES, "continue_final_message": True}, "continue_final_message"),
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
    huge = "~" * (4 << 20)
    for path, body in (("/completion", {"prompt": huge}), (CHAT, {"messages": [{"role": "user", "content": huge}]})):
        assert http.post(path, json=body).json()["error"]["n_prompt_tokens"] == pytest.approx(len(huge), rel=0.001)
    assert status_for_a_claim(http, "/tokenize", 1 << 30 | 1) == 413
    at_limit, past = (
        http.post(
            "/apply-template",
            content=b'{"messages":%s,"chat_template_kwargs":%s1%s}'
            % (json.dumps(MESSAGES).encode(), b'{"a":' * n, b"}" * n),
        )
        for n in (199, 200)
    )
    assert (at_limit.status_code, past.json()["error"]["message"]) == (200, "body: it nests over 200 deep")


def test_routes_that_need_a_flag_say_which(http, undrafted):
    for response, flag in (
        (undrafted.get("/metrics"), "--metrics"),
        (http.post("/slots/0?action=save"), "--slot-save-path"),
    ):
        assert (response.status_code, response.json()["error"]["type"]) == (501, "not_supported_error")
        assert flag in response.text


def test_a_port_in_use_is_one_line(http):
    result = ggtool("serve", "-m", TRUNK, "--port", http.base_url.port, expect=1)
    assert result.stderr.startswith("error: cannot listen on 127.0.0.1") and result.stderr.count("\n") == 1


def test_a_number_means_the_same_however_it_is_written(http):
    body = {"prompt": "The river", "n_predict": 6, "return_tokens": True}
    tokens = post(http, "/completion", **body)["tokens"]
    for zero in (0, 0.0):
        assert post(http, "/completion", **body | {"n_predict": 6.0}, logit_bias={tokens[0]: zero})["tokens"] == tokens
    assert post(http, "/completion", **body, logit_bias={tokens[0]: False})["tokens"][0] != tokens[0]


def test_half_a_surrogate_pair_is_a_replacement_character(http):
    body = rb'{"content": "\ud83d\ud83d\ude42\\ud83d\uDE42"}'
    assert http.post("/tokenize", content=body).json() == post(http, "/tokenize", content="\ufffd🙂\\ud83d\ufffd")


def test_each_prompt_gets_each_of_its_choices_and_they_share_it(http):
    body = {"max_tokens": 5, "temperature": 1}
    prompts = ["The mill " * 20, "A river " * 20]
    reply = post(http, "/v1/completions", prompt=prompts, n=2, seed=3, **body)
    alone = [post(http, "/completion", prompt=prompt, seed=seed, **body) for prompt in prompts for seed in (3, 4)]
    texts = [each["content"] for each in alone]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    n_prompt = sum(each["tokens_evaluated"] for each in alone[::2])
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (n_prompt, 20)
    assert reply["timings"]["prompt_n"] <= n_prompt + 32 and alone[0]["prompt"] == prompts[0]
    assert [each["content"] for each in post(http, "/completion", prompt=prompts, seed=3, **body)] == texts[::2]

    chat = {"messages": MESSAGES, "n": 2, "seed": 3} | body
    *chunks, _ = events(http.post(CHAT, json=chat | {"stream": True}))
    choices = [chunk["choices"][0] for chunk in chunks]
    streamed = ["".join(each["delta"].get("content") or "" for each in choices if each["index"] == i) for i in (0, 1)]
    assert streamed == [choice["message"]["content"] for choice in post(http, CHAT, **chat)["choices"]]
    assert streamed[0] != streamed[1]


def test_probabilities_after_sampling_are_those_of_the_draw(http):
    body = {"prompt": PROMPT, "n_predict": 1, "n_probs": 5, "temperature": 2, "top_k": 3, "top_p": 1, "min_p": 0}
    (before,), (after,) = (
        post(http, "/completion", **body, post_sampling_probs=is_after)["completion_probabilities"]
        for is_after in (False, True)
    )
    weights = {top["id"]: math.exp(top["logprob"] / 2) for top in before["top_logprobs"][:3]}
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {top["id"]: top["prob"] for top in after["top_probs"]} == pytest.approx(expected)
    assert after["prob"] == pytest.approx(expected[after["id"]])


def test_clients_are_told_of_a_full_context_in_the_words_that_they_know(http):
    body = {"input": "~" * 200_000}
    assert "exceeds the available context size" in http.post(RESPONSES, json=body).json()["error"]["message"]
    last = events(http.post(RESPONSES, json=body | {"stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_infill_needs_a_model_with_its_tokens(http):
    error = http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"}).json()["error"]
    assert (error["code"], error["message"]) == (501, "this model has no fill-in-the-middle tokens")
