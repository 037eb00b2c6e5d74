"""The README and Getting started, followed on the real SmolLM2-135M-Instruct. The first run downloads 270 MB.

Both SDKs use the README's server. tests/soak/test_install.py runs the commands that install.
"""

import sys
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field
from support.chats import user
from support.manual import INSTALLS, README, Reader, commands, follow_the_walk
from support.processes import client_for

pytestmark = [
    pytest.mark.network,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the manual's commands are for a Unix shell"),
]

QUESTION = "What is the capital of France?"
ASK = {"model": "demo", "messages": [user(QUESTION)], "max_tokens": 100}
CHAT, SERVE = (command for command in commands(README) if not command.startswith((*INSTALLS, "pytest")))


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


class Weather(BaseModel):
    city: str = Field(max_length=12)


@pytest.fixture(scope="module")
def first_answer(tmp_path_factory):
    """The README's first chat, which downloads and converts the model."""
    return Reader(tmp_path_factory.mktemp("chat")).type(CHAT, QUESTION)


@pytest.fixture(scope="module")
def http(first_answer, tmp_path_factory):
    as_in_the_chat = {"LLAMA_ARG_CACHE_TYPE_K": "f16", "LLAMA_ARG_CACHE_TYPE_V": "f16"}
    with Reader(
        tmp_path_factory.mktemp("serve"), HF_HUB_OFFLINE="1", LLAMA_ARG_N_PREDICT="100", **as_in_the_chat
    ) as reader:
        assert "converting" not in reader.type(SERVE)
        with client_for(reader.port) as client:
            yield client


def test_the_readmes_chat_and_server_give_the_same_answer_and_download_once(first_answer, sdk):
    (choice,) = sdk.chat.completions.create(**ASK | {"max_tokens": 12}).choices
    assert "Paris" in first_answer == choice.message.content + "\n"


def test_getting_started_works_as_written(first_answer, tmp_path):
    # To save time there is no OpenCL driver to check, and `doctor` sizes its texts for a fraction of a second.
    (tmp_path / "ggtool").write_text(
        f"#!{sys.executable}\n"
        "import sys\n"
        "if sys.argv[1] == 'doctor':\n"
        "    from ggtool.measure.doctor import pace\n"
        "    pace.STEP_SECONDS = 0.1\n"
        "from ggtool.cli.app import main\n"
        "main()\n"
    )
    (tmp_path / "ggtool").chmod(0o755)
    with Reader(tmp_path, programs=tmp_path, HF_HUB_OFFLINE="1", OCL_ICD_VENDORS=str(tmp_path)) as reader:
        follow_the_walk(reader)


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
