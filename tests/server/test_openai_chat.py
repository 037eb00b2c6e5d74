"""Chat completions in the 27B's chat format, through the official SDK."""

import json

import pytest
from support.chats import WEATHER, user, xml_call
from support.processes import post
from support.scripted import scripted_server

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
ASK = {"model": "any", "messages": [user("Weather?")]}
PARIS = xml_call(city="Paris")
XHIGH, LOW = "effort is set to xhigh", "effort is set to low"


@pytest.fixture
def http(scripted):
    scripted.script = "Hm.\n</think>\n\nSunny."
    return scripted


def streamed(sdk, **options):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_parallel_calls_make_a_round_trip(http, sdk):
    code = "  a </parameter> b\n\tsecond\nthird\n"
    http.script = f"Hm.\n</think>\n\nLooking.\n\n{xml_call(days=30, city='02134')}\n{xml_call(city=code)}"
    reply = sdk.chat.completions.create(**ASK, tools=TOOLS)
    for choice in (reply.choices[0], streamed(sdk, **ASK, tools=TOOLS)):
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
            "tool_calls",
            "Looking.",
            "Hm.",
        )
        assert calls_of(choice) == [("weather", {"days": 30, "city": "02134"}), ("weather", {"city": code})]
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 8

    message, written, http.script = reply.choices[0].message, http.prompt + http.script, "</think>Sunny."
    results = [{"role": "tool", "tool_call_id": call.id, "content": "20 °C"} for call in message.tool_calls]
    assert results[0]["tool_call_id"] != results[1]["tool_call_id"]
    answer = sdk.chat.completions.create(model="any", messages=[*ASK["messages"], message, *results], tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Sunny.", "stop")
    assert http.prompt.startswith(written + "<|im_end|>\n<|im_start|>user\n<tool_response>\n20 °C\n")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_call_keeps_three_lines(http, sdk, choice):
    http.script = "Hm.\n</think>\n\n" + xml_call(city="one\ntwo\nthree")
    reply = streamed(sdk, **ASK, tools=TOOLS, tool_choice=choice)
    assert calls_of(reply) == [("weather", {"city": "one\ntwo\nthree"})] and not reply.message.content


def test_the_choice_overrules_the_model_and_keeps_the_prompt(http, sdk):
    now = [*TOOLS, {"type": "function", "function": {"name": "now"}}]
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": now[1:]}}
    prompts, names = set(), []
    for options in ({"tool_choice": "none"}, {"tool_choice": only_now}, {"parallel_tool_calls": False}, {}):
        http.script = f"</think>{PARIS}\n{PARIS}"
        (choice,) = sdk.chat.completions.create(**ASK, tools=now, max_tokens=400, **options).choices
        names.append([name for name, _ in calls_of(choice)][:2])
        prompts.add(http.prompt)
    assert (names[0], set(names[1]), names[2:], len(prompts)) == ([], {"now"}, [["weather"], ["weather"] * 2], 1)


def test_a_call_in_a_thought_is_returned(http, sdk):
    http.script = f"I will look.\n{PARIS}"
    choice = streamed(sdk, **ASK, tools=TOOLS)
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I will look.")
    assert calls_of(choice) == [("weather", {"city": "Paris"})]


def test_a_cut_call_ends_with_length_and_can_be_sent_back(http, sdk):
    http.script = "</think>" + xml_call(city="Par" * 100)
    (choice,) = sdk.chat.completions.create(**ASK, tools=TOOLS, max_tokens=80).choices
    arguments = choice.message.tool_calls[0].function.arguments
    assert choice.finish_reason == "length" and arguments.startswith('{"city": "Par')
    empty = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": ""}}]}
    post(http, CHAT, messages=[user("a"), choice.message.model_dump(), user("b"), empty, user("c")], max_tokens=1)
    assert xml_call(city=arguments.removeprefix('{"city": "')) in http.prompt and xml_call() in http.prompt


@pytest.mark.parametrize(
    ("effort", "expected"), [(None, []), ("medium", []), ("high", [XHIGH]), ("max", [XHIGH]), ("minimal", [LOW])]
)
def test_every_place_for_an_effort_has_one_mapping(http, effort, expected):
    for body in (
        {"reasoning_effort": effort},
        {"reasoning": {"effort": effort}},
        {"output_config": {"effort": effort}},
        {"chat_template_kwargs": {"reasoning_effort": effort}},
    ):
        prompt = post(http, "/apply-template", **ASK, **body)["prompt"]
        assert [line for line in (XHIGH, LOW) if line in prompt] == expected and prompt.endswith("<think>\n")
    for path, body in ((CHAT, ASK), ("/v1/messages", ASK), ("/v1/responses", {"input": "Weather?"})):
        post(http, path, **body, reasoning={"effort": effort})
        assert http.prompt == prompt


@pytest.mark.parametrize("cap", [1, 4, 12, 16, 60])
def test_a_small_cap_leaves_room_for_an_answer(http, cap):
    http.script = "~" * 100
    reply = post(http, CHAT, **ASK, max_tokens=cap)
    assert len(reply["choices"][0]["message"]["content"]) >= cap / 2 and reply["usage"]["completion_tokens"] == cap


def test_a_nearly_full_context_leaves_room_for_an_answer(http):
    http.script = "~" * 200
    (choice,) = post(http, CHAT, messages=[user("~" * 4000)])["choices"]
    assert (
        choice["message"]["content"] and choice["message"]["reasoning_content"] and choice["finish_reason"] == "length"
    )


def test_a_request_sets_a_budget_and_its_stops_spare_the_thought(http):
    http.script = "~~~~~~~~"
    message = post(http, CHAT, **ASK, thinking_budget_tokens=3)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("~~~", "~~~~~")
    http.script = "a\nb\n</think>\n\nc\nd"
    message = post(http, CHAT, **ASK, stop="\n")["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("a\nb", "c")


def test_the_servers_reasoning_settings_bound_what_a_request_asks(flagship_template):
    settings = {"reasoning_budget": 4, "reasoning_budget_message": "Enough.", "reasoning_max_tokens_floor": 50}
    settings |= {"reasoning_effort": "high", "reasoning_effort_allow": ["high"], "reasoning_effort_fallback": "low"}
    with scripted_server(chat_template_file=flagship_template, **settings) as http:
        http.script = "~" * 10
        message = post(http, CHAT, **ASK, max_tokens=2, reasoning_budget_tokens=9)["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("~~~~\nEnough.", "~" * 6) and XHIGH in http.prompt
        for effort, expected in (("max", XHIGH), ("medium", LOW), ("turbo", LOW), ("none", "</think>")):
            assert expected in post(http, "/apply-template", **ASK, reasoning_effort=effort)["prompt"]


def test_late_system_messages_an_old_image_and_no_query_are_served(http):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}]}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "A map:"}, image]}
    first, second, late = (
        {"role": role, "content": f"Rule {i}."} for i, role in enumerate(["system", "developer"] * 2) if i < 3
    )
    assert (
        post(http, CHAT, messages=[first, second, call, result, late])["choices"][0]["message"]["content"] == "Sunny."
    )
    assert "Rule 0.\n\nRule 1." in http.prompt and "user\nRule 2." in http.prompt
    assert "A map:\n[image_url omitted: this model reads only text]" in http.prompt


def test_a_schema_holds_after_the_thought_or_gives_way_to_a_call(http, sdk):
    shape = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    http.script = 'Not JSON.\n</think>\n\n{"city": "<tool_call>"}'
    message = streamed(sdk, **ASK, tools=TOOLS, response_format=shape).message
    assert (message.reasoning_content, message.content) == ("Not JSON.", '{"city": "<tool_call>"}')
    http.script = f"</think>\n\n{PARIS}"
    assert calls_of(streamed(sdk, **ASK, tools=TOOLS, response_format=shape)) == [("weather", {"city": "Paris"})]


def test_a_custom_tool_is_called_with_raw_input(http, sdk):
    http.script = "</think>" + xml_call("run", input='print("a")\n')
    (choice,) = sdk.chat.completions.create(**ASK, tools=[{"type": "custom", "custom": {"name": "run"}}]).choices
    assert (choice.message.tool_calls[0].type, choice.message.tool_calls[0].custom.input) == ("custom", 'print("a")\n')


@pytest.mark.parametrize("script", ["Hm.", "Hm. <tool_call>\n<function=weather>\n"])
def test_an_end_of_turn_in_a_thought_closes_it_and_an_answer_follows(http, script):
    http.script = script
    (choice,) = post(http, CHAT, **ASK, tools=TOOLS, max_tokens=200)["choices"]
    assert choice["message"]["reasoning_content"] == script.strip() and choice["message"]["content"].strip()


def test_a_final_assistant_message_keeps_its_thought(http):
    http.script, begun = " more.</think>Done.", {"role": "assistant", "reasoning_content": "So", "content": ""}
    message = post(http, CHAT, messages=[user("a"), begun])["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" more.", "Done.")
    assert http.prompt.endswith("assistant\n<think>\nSo")

    def prompt(**options):
        return post(http, "/apply-template", messages=[user("a"), begun | {"content": "It"}], **options)["prompt"]

    assert prompt().endswith("assistant\n<think>\nSo\n</think>\n\nIt")
    assert prompt(add_generation_prompt=False) == prompt() + "<|im_end|>\n"
    assert prompt(continue_final_message=False) == prompt() + "<|im_end|>\n<|im_start|>assistant\n<think>\n"


def test_each_spelling_of_a_history_gives_one_prompt(http):
    call = {"name": "weather", "arguments": '{"city": "a"}'}
    histories = [
        [{"reasoning_content": "Hm", "tool_calls": [{"function": call}]}, {"role": "tool", "content": ""}],
        [{"reasoning": "Hm", "function_call": call}, {"role": "function", "name": "weather", "content": None}],
        [{"content": [{"type": "thinking", "thinking": "Hm"}], "function_call": call}, {"role": "tool", "content": []}],
    ]
    messages = [[user("a"), {"role": "assistant"} | turn, result] for turn, result in histories]
    (prompt,) = {post(http, "/apply-template", messages=each)["prompt"] for each in messages}
    assert f"Hm\n</think>\n\n{xml_call(city='a')}" in prompt
