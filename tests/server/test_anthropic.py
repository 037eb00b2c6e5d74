"""Anthropic's messages under the 27B's template, through the official SDK."""

import logging

import anthropic
import pytest
from support.chats import WEATHER, user, xml_call

TOOLS = [{"name": "weather", "description": "Forecasts", "input_schema": WEATHER}]
ASK = {"model": "any", "max_tokens": 500, "messages": [user("Weather?")]}


@pytest.fixture
def http(scripted):
    scripted.script = "Hm.\n</think>\n\nSunny. Warm."
    return scripted


def blocks(message):
    return [block.model_dump(include={"type", "thinking", "text", "name", "input"}) for block in message.content]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_make_a_round_trip(http, claude, display):
    http.script = f"Hm.\n</think>\n\nLooking.\n\n{xml_call(city='02134', days=30)}\n{xml_call(city='true')}"
    options = ASK | {"tools": TOOLS, "system": "Be brief.", "thinking": {"type": "adaptive", "display": display}}
    message = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        kinds = [event.type for event in stream if event.type.startswith(("message", "content_block_st"))]
        again = stream.get_final_message()
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    assert (
        blocks(again)
        == blocks(message)
        == [
            {"type": "thinking", "thinking": "Hm." if display == "summarized" else ""},
            {"type": "text", "text": "Looking."},
            {"type": "tool_use", "name": "weather", "input": {"city": "02134", "days": 30}},
            {"type": "tool_use", "name": "weather", "input": {"city": "true"}},
        ]
    )
    n_prompt = claude.messages.count_tokens(**{k: v for k, v in options.items() if k != "max_tokens"}).input_tokens
    for reply in (message, again):
        assert (reply.stop_reason, reply.usage.input_tokens + reply.usage.cache_read_input_tokens) == (
            "tool_use",
            n_prompt,
        )

    written, http.script = http.prompt + http.script, "</think>Sunny."
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "20"} for block in again.content[2:]]
    history = [*ASK["messages"], {"role": "assistant", "content": again.content}, user(results)]
    answer = claude.messages.create(**options | {"messages": history})
    assert (answer.content[0].text, answer.stop_reason) == ("Sunny.", "end_turn")
    assert http.prompt.startswith(written + "<|im_end|>\n<|im_start|>user\n<tool_response>\n20\n")


def test_a_reply_says_whether_a_stop_sequence_or_the_cap_ended_it(http, claude):
    message = claude.messages.create(**ASK, stop_sequences=[" Warm"])
    assert (message.content[1].text, message.stop_reason, message.stop_sequence) == ("Sunny.", "stop_sequence", " Warm")
    http.script = "</think>" + xml_call(city="Par" * 100)
    message = claude.messages.create(**ASK | {"max_tokens": 80}, tools=TOOLS)
    assert message.stop_reason == "max_tokens" and message.content[0].input["city"].startswith("Par")


def test_thinking_can_be_disabled_or_given_a_budget(http, claude):
    http.script = "~~~~~"
    assert blocks(claude.messages.create(**ASK, thinking={"type": "disabled"})) == [{"type": "text", "text": "~~~~~"}]
    assert http.prompt.endswith("<think>\n\n</think>\n\n")
    thought, text = claude.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 2}).content
    assert (thought.thinking, text.text) == ("~~", "~~~")


def test_a_changing_billing_header_keeps_the_cache(http, claude):
    def ask(code):
        texts = [f"x-anthropic-billing-header: cc_version=2.1.{code}; cch={code};", "You are an agent. " * 20]
        with claude.messages.stream(**ASK, system=[{"type": "text", "text": text} for text in texts]) as stream:
            return next(iter(stream)).message.usage, stream.get_final_message().usage

    ask("11111")
    at_start, at_end = ask("22222")
    assert at_start.input_tokens == at_end.input_tokens <= 32 and at_end.cache_read_input_tokens > 100


def test_an_image_from_a_tool_is_a_placeholder_and_one_from_the_user_is_refused(http, claude, caplog):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": [image], "is_error": True}])
    notes = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Rain"}}
    with caplog.at_level(logging.INFO):
        claude.messages.create(**ASK | {"messages": [user([notes]), call, result, user("And?")]})
    assert "user\nRain" in http.prompt and "<tool_response>\nError: [image omitted" in http.prompt
    assert "messages.2.content.0.content.0: the model sees a placeholder" in caplog.text
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0\.type: this model reads only text"):
        claude.messages.create(**ASK | {"messages": [user([image])]})


def test_errors_have_the_apis_shape(claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        claude.messages.create(**ASK | {"messages": [user("~" * 5000)]}, stream=True)
    assert caught.value.body["type"] == "error"


def test_a_deferred_tool_appears_where_it_is_found_and_can_be_called(http, claude):
    search = {"name": "search", "input_schema": {"type": "object"}}
    http.script = "\n</think>\n\n" + xml_call("search")
    first = claude.messages.create(**ASK, tools=[search])
    written, http.script = http.prompt + http.script, "</think>" + xml_call(city="Oslo")
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    history = [*ASK["messages"], {"role": "assistant", "content": first.content}, user([found])]
    second = claude.messages.create(**ASK | {"messages": history}, tools=[search, TOOLS[0] | {"defer_loading": True}])
    assert http.prompt.startswith(written) and "Forecasts" in http.prompt.removeprefix(written)
    assert second.content[0].input == {"city": "Oslo"}
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - 16
