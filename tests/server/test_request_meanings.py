"""Requests mean what their clients meant, and a refusal names the real cause."""

import json
from unittest import mock

import pytest

USER = {"role": "user", "content": "Go."}


def chat_history(calls, results):
    made = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in calls]
    answers = [{"role": "tool", "tool_call_id": name, "content": f"result-{name}"} for name in results]
    return "/v1/chat/completions", {"messages": [USER, {"role": "assistant", "tool_calls": made}, *answers]}


def anthropic_history(calls, results):
    made = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in calls]
    answers = [{"type": "tool_result", "tool_use_id": name, "content": f"result-{name}"} for name in results]
    turns = [{"role": "assistant", "content": made}, {"role": "user", "content": answers}]
    return "/v1/messages", {"messages": [USER, *turns]}


def responses_history(calls, results):
    made = [{"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in calls]
    answers = [{"type": "function_call_output", "call_id": name, "output": f"result-{name}"} for name in results]
    return "/v1/responses", {"input": [USER, *made, *answers]}


@pytest.mark.parametrize("history", [chat_history, anthropic_history, responses_history])
@pytest.mark.parametrize(
    ("calls", "results", "expected"),
    [
        ("ab", "ba", ["result-a", "result-b"]),
        ("abcd", "ca", ["result-a", "[no result]", "result-c"]),
        ("ab", "yx", ["result-y", "result-x"]),
    ],
)
def test_results_reach_the_model_in_the_order_of_their_calls(scripted, history, calls, results, expected):
    scripted.script, (path, body) = "a", history(calls, results)
    assert scripted.post(path, json=body | {"max_tokens": 1}).status_code == 200
    shown = [part.partition("\n")[0] for part in scripted.prompt.split("<tool_response>\n")[1:]]
    assert shown == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stop": ["a"] * 257}, "at most 256 items"),
        ({"stop": "a" * 1025}, "at most 1024"),
        ({"stop": ["a" * 1025]}, "at most 1024"),
        ({"continue_final_message": "thought"}, "'reasoning_content'"),
        ({"logit_bias": {"1": 1e31}}, "less than or equal to"),
    ],
)
def test_a_field_with_two_forms_is_refused_for_the_form_that_was_sent(scripted, fields, words):
    reply = scripted.post("/v1/chat/completions", json={"messages": [USER]} | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_an_empty_format_asks_for_nothing(scripted):
    scripted.script, body = "plain", {"messages": [USER], "response_format": {}, "reasoning_effort": "none"}
    assert scripted.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == "plain"


def test_progress_counts_only_the_tokens_that_have_been_read(scripted):
    scripted.script, body = "a", {"prompt": "q" * 300, "stream": True, "return_progress": True, "cache_prompt": False}
    lines = scripted.post("/completion", json=body | {"timings_per_token": True, "n_predict": 1}).text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "prompt_progress" in line]
    assert [chunk["timings"]["prompt_n"] for chunk in chunks] == [0, 128, 256, 299, 300]


def test_each_prompt_is_checked_once_however_many_choices_it_has(scripted):
    scripted.script = ""
    with mock.patch.object(scripted.engine, "check", wraps=scripted.engine.check) as check:
        reply = scripted.post("/v1/completions", json={"prompt": ["a", "b"], "n": 3}).json()
    assert (len(reply["choices"]), check.call_count) == (6, 2)
