"""OpenAI's responses under the 27B's template, through the official SDK."""

import json

import pytest
from support.chats import WEATHER, user, xml_call

WEATHER_TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
PATCH = '*** Begin Patch\n+print("é\\n")\n+  indented\n*** End Patch'
PATCH_GRAMMAR = 'start: "*** Begin Patch" LF ("+" /.+/ LF)+ "*** End Patch" LF?\n%import common.LF'
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}


@pytest.fixture
def http(scripted):
    return scripted


def stream_of(sdk, **options):
    with sdk.responses.stream(model="any", **options) as stream:
        events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return events, stream.get_final_response()


def deltas(events, name):
    return [event.delta for event in events if event.type == f"response.{name}.delta"]


def test_reasoning_text_and_a_call_make_a_round_trip(http, sdk):
    http.script = f"Hm.\n</think>\n\nLooking.\n\n{xml_call(city='02134', days=30)}"
    options = {"input": "Weather?", "instructions": "Be brief.", "tools": [WEATHER_TOOL, {"type": "web_search"}]}
    events, streamed = stream_of(sdk, **options)
    for response in (streamed, sdk.responses.create(model="any", **options)):
        reasoning, _, call = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Hm.", "Looking.")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "02134", "days": 30})
    joined = ["".join(deltas(events, name)) for name in ("reasoning_text", "output_text", "function_call_arguments")]
    assert joined == ["Hm.", "Looking.", call.arguments]
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens

    written, http.script = http.prompt + http.script, "</think>Sunny."
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "20"}
    history = [user([{"type": "input_text", "text": "Weather?"}]), *response.output, result]
    assert sdk.responses.create(model="any", **options | {"input": history}).output_text == "Sunny."
    assert http.prompt.startswith(written + "<|im_end|>\n<|im_start|>user\n<tool_response>\n20\n")


def test_a_custom_tool_has_raw_input(http, sdk):
    http.script = "</think>" + xml_call("apply_patch", input=PATCH)
    events, response = stream_of(sdk, input="Fix it.", tools=[PATCH_TOOL])
    (call,) = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert "".join(pieces := deltas(events, "custom_tool_call_input")) == PATCH and len(pieces) > 5

    http.script = "</think>Done."
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    assert (
        sdk.responses.create(model="any", input=[user("Fix it."), call, result], tools=[PATCH_TOOL]).output_text
        == "Done."
    )
    assert xml_call("apply_patch", input=PATCH) in http.prompt


def test_a_call_names_its_tools_namespace(http, sdk):
    http.script = "</think>" + xml_call("met.weather", city="Oslo")
    tools = [{"type": "namespace", "name": "met", "description": "", "tools": [WEATHER_TOOL]}]
    (call,) = sdk.responses.create(model="any", input="a", tools=tools).output
    assert (call.namespace, call.name, call.arguments) == ("met", "weather", '{"city": "Oslo"}')


def test_a_cut_reply_is_incomplete_and_has_its_logprobs(http, sdk):
    http.script = "a</think>" + "~" * 50
    *_, last = sdk.responses.create(model="any", input="a", max_output_tokens=20, top_logprobs=2, stream=True)
    response, message = last.response, last.response.output[-1]
    assert (last.type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (message.status, response.usage.output_tokens_details.reasoning_tokens) == ("incomplete", 2)
    assert [(entry.token, len(entry.top_logprobs)) for entry in message.content[0].logprobs] == [("~", 2)] * 18


def test_a_clients_search_adds_tools_and_items_that_cannot_be_read_are_passed_over(http, sdk):
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
    opening = [{"type": "additional_tools", "role": "developer", "tools": [search]}, user("Weather?")]
    http.script = "\n</think>\n\n" + xml_call("tool_search", query="rain")
    (call,) = stream_of(sdk, input=opening)[1].output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "rain"})

    written, http.script = http.prompt + http.script, "</think>" + xml_call(city="Oslo")
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [WEATHER_TOOL]}
    unread = [{"type": "item_reference", "id": "a"}, {"type": "compaction", "encrypted_content": "b"}]
    (second,) = sdk.responses.create(model="any", input=[*opening, call, found, *unread]).output
    assert second.name == "weather" and http.prompt.startswith(written)
    assert '"name": "weather"' in http.prompt.removeprefix(written) and "summary of the earlier" in http.prompt
