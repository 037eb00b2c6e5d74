"""A client cannot take back an earlier turn, so nothing in one refuses the request."""

import pytest
from support.chats import WEATHER, user, xml_call
from support.processes import post

CITED = {
    "type": "search_result",
    "title": "T",
    "content": [{"type": "text", "text": "t"}],
    "citations": {"enabled": True},
}


@pytest.mark.parametrize(
    ("path", "earlier"),
    [
        ("/v1/chat/completions", user(None)),
        ("/v1/chat/completions", {"role": "tool", "content": [{"type": "text"}, {"type": "tool_reference"}]}),
        ("/v1/chat/completions", {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a'}}]}),
        ("/v1/messages", user([CITED])),
        ("/v1/messages", user([{"type": "tool_result", "tool_use_id": "a", "content": [CITED]}])),
        ("/v1/responses", {"type": "function_call_output", "call_id": "a"}),
        ("/v1/responses", {"type": "compaction_trigger"}),
        ("/v1/responses", {"type": "tool_search_output", "tools": [{"type": "web_search"}]}),
    ],
)
def test_an_odd_earlier_item_is_read_as_far_as_it_can_be(scripted, path, earlier):
    scripted.script, key = "</think>Yes.", "input" if "responses" in path else "messages"
    post(scripted, path, **{key: [user("First"), earlier, user("Last")]}, max_tokens=1)
    assert "First" in scripted.prompt and "Last" in scripted.prompt


def test_citations_are_still_refused_in_the_newest_message(scripted):
    reply = scripted.post("/v1/messages", json={"messages": [user([CITED])]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages.0.content.0.citations")


@pytest.mark.parametrize("left_out", ["</parameter>\n", "<tool_call>\n"])
def test_a_call_that_lacks_a_tag_is_one_call_and_ends_the_turn(scripted, left_out):
    scripted.script = "Hm.</think>" + xml_call(city="Paris").replace(left_out, "")
    tools = [{"function": {"name": "weather", "parameters": WEATHER}}]
    (choice,) = post(scripted, "/v1/chat/completions", messages=[user("a")], tools=tools, max_tokens=200)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Paris"}'}
    assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]
