"""The demo recipe on the real SmolLM2-135M-Instruct, through both SDKs. The first run downloads 270 MB."""

import os
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field
from support.chats import user
from support.processes import ggtool, server

pytestmark = [pytest.mark.network, pytest.mark.slow]

QUESTION = "What is the capital of France?"
ASK = {"model": "demo", "messages": [user(QUESTION)], "max_tokens": 100}


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


class Weather(BaseModel):
    city: str = Field(max_length=12)


@pytest.fixture(scope="module")
def http():
    with server("--recipe", "demo", "--seed", 1, "-t", 1) as client:
        yield client


def test_the_demo_answers_and_starts_again_offline(sdk):
    (choice,) = sdk.chat.completions.create(**ASK).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    again = ggtool("chat", "--recipe", "demo", "--seed", 1, input=QUESTION, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert again.stdout == choice.message.content + "\n"
    assert "converting" not in again.stderr


def test_every_api_and_stream_helper_gives_the_same_text(sdk, claude):
    with sdk.chat.completions.stream(**ASK) as stream:
        text = stream.get_final_completion().choices[0].message.content
    with sdk.responses.stream(model="demo", input=QUESTION) as stream:
        assert stream.get_final_response().output_text == text
    with claude.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == text
    assert "Paris" in text == claude.messages.create(**ASK).content[0].text


def test_every_api_parses_a_schema(sdk, claude):
    with sdk.chat.completions.stream(**ASK, response_format=Capital) as stream:
        parsed = [stream.get_final_completion().choices[0].message.parsed]
    parsed.append(sdk.responses.parse(model="demo", input=QUESTION, text_format=Capital).output_parsed)
    parsed.append(claude.messages.parse(**ASK, output_format=Capital).parsed_output)
    assert [capital.city for capital in parsed] == ["Paris"] * 3


def test_a_tool_round_trip_under_a_template_with_no_tools(sdk, claude):
    history, tools = [user("What is the weather in Paris?")], [openai.pydantic_function_tool(Weather)]
    choice = {"type": "function", "function": {"name": "Weather"}}
    with sdk.chat.completions.stream(**ASK | {"messages": history}, tools=tools, tool_choice=choice) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Paris")
    results = [message, {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."}]
    answer = sdk.chat.completions.create(model="demo", messages=history + results, max_tokens=30)
    assert answer.choices[0].message.content

    tool = {"name": "Weather", "input_schema": Weather.model_json_schema()}
    forced = {"type": "any", "disable_parallel_tool_use": True}
    (block,) = claude.messages.create(**ASK | {"messages": history}, tools=[tool], tool_choice=forced).content
    assert isinstance(block, anthropic.types.ToolUseBlock) and block.input == {"city": "Paris"}
