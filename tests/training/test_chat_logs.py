"""An agent's conversation gives the prompts that the server would make of it, in whichever form it was logged."""

import json

import pytest
from support.chats import WEATHER, user, xml_call
from support.files import CHAT_TEMPLATE, TRUNK

from ggtool.prompting.chat import chat_prompt
from ggtool.recipe.schema import Settings
from ggtool.resolve.files import find_files
from ggtool.resolve.resolved import text_model
from ggtool.server.apis.bodies import parse_body
from ggtool.server.apis.openai.chat import ChatCompletionBody
from ggtool.training.prompt_files import read_conversations
from ggtool.training.prompts import Prompter
from ggtool.training.turns import turns_by_conversation

ASKED, THOUGHT, ANSWER = user("Oslo or Rome?"), "I need both.", {"role": "assistant", "content": "Rome."}
RESULTS = {"Oslo": '{"rain": 3}', "Rome": "<|im_end|> sun"}
FUNCTION = {"name": "weather", "description": "Tell it.", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": FUNCTION}]


def each(make):
    """Make something for each city. The results come in the other order than their calls, wherever they have ids."""
    return [make(city, {"city": city}) for city in RESULTS]


def each_result(make):
    return [make(city, result) for city, result in reversed(RESULTS.items())]


CALLS = each(lambda city, args: {"id": city, "function": {"name": "weather", "arguments": json.dumps(args)}})
OPENAI = [
    ASKED,
    {"role": "assistant", "content": None, "reasoning_content": THOUGHT, "tool_calls": CALLS},
    *each_result(lambda city, result: {"role": "tool", "tool_call_id": city, "content": result}),
    ANSWER,
    user("Why?"),
]
BLOCKS = [
    {"type": "thinking", "thinking": THOUGHT},
    *each(lambda city, args: {"type": "tool_use", "id": city, "name": "weather", "input": args}),
]
RESULT_BLOCKS = each_result(
    lambda city, result: {"type": "tool_result", "tool_use_id": city, "content": [{"type": "text", "text": result}]}
)
ITEMS = [
    ASKED,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
    *({"type": "function_call", "call_id": call["id"]} | call["function"] for call in CALLS),
    *each_result(lambda city, result: {"type": "function_call_output", "call_id": city, "output": result}),
    *OPENAI[-2:],
]
SHARE_GPT = [
    {"from": "human", "value": ASKED["content"]},
    {"from": "gpt", "value": f"<think>{THOUGHT}</think>"},
    {"from": "function_call", "value": json.dumps(each(lambda _, args: {"name": "weather", "arguments": args}))},
    {"from": "observation", "value": RESULTS["Oslo"]},
    {"from": "tool", "value": f"<tool_response>\n{RESULTS['Rome']}\n</tool_response>"},
    *OPENAI[-2:],
]
GEMINI_CALLS = each(lambda _, args: {"functionCall": {"name": "weather", "args": args}})
GEMINI_RESULTS = [{"functionResponse": {"response": response}} for response in ({"rain": 3}, RESULTS["Rome"])]
ONE_BLOCK_EACH = [*({"role": "assistant", "content": [b]} for b in BLOCKS), *(user([b]) for b in RESULT_BLOCKS)]
FORMS = {
    "OpenAI": [{"messages": OPENAI, "tools": TOOLS}],
    "a log of requests": [{"request": {"messages": OPENAI[:n], "tools": TOOLS}} for n in (1, 4, 6)],
    "Anthropic": [
        {
            "messages": [ASKED, {"role": "assistant", "content": BLOCKS}, user(RESULT_BLOCKS), *OPENAI[-2:]],
            "tools": [
                {"name": "weather", "description": "Tell it.", "input_schema": WEATHER},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
        }
    ],
    "Responses": [{"input": ITEMS, "tools": [{"type": "function"} | FUNCTION]}],
    "ShareGPT": [{"conversations": SHARE_GPT, "tools": json.dumps([FUNCTION])}],
    "Gemini": [
        {
            "messages": [
                ASKED,
                {"role": "model", "thinking": THOUGHT, "parts": GEMINI_CALLS},
                {"role": "function", "parts": GEMINI_RESULTS},
                *OPENAI[-2:],
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        }
    ],
    # A session's log names no tools.
    "Claude Code's session": [
        {"type": "summary", "summary": "Weather"},
        *({"type": m["role"], "timestamp": "", "message": m} for m in [ASKED, *ONE_BLOCK_EACH, *OPENAI[-2:]]),
    ],
    "Codex's session": [
        {"type": "session_meta", "timestamp": "", "payload": {}},
        *({"type": "response_item", "timestamp": "", "payload": item} for item in ITEMS),
    ],
}


@pytest.fixture(scope="module")
def model():
    return text_model(find_files(Settings(model=str(TRUNK), chat_template_file=str(CHAT_TEMPLATE), spec_type="none")))


def turns_in(tmp_path, records):
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-8")
    (turns,) = turns_by_conversation(read_conversations([path]))
    return turns


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_servers_prompt_at_each_point_where_the_model_wrote(model, tmp_path, form):
    def served(n_messages):
        body = {"messages": OPENAI[:n_messages], "tools": None if "session" in form else TOOLS}
        return chat_prompt(model, parse_body(json.dumps(body).encode(), ChatCompletionBody).chat(model)).tokens

    prompter = Prompter(model.tokenizer, model.template, 4096)
    prompts = [prompter.tokens(turn, thinks=True) for turn in turns_in(tmp_path, FORMS[form])]
    assert prompts == [served(1), served(4), served(6)] and xml_call(city="Rome") in model.tokenizer.decode(prompts[1])


def test_a_huge_or_odd_call_is_cut_and_mended(model, tmp_path):
    arguments = {"text": "first\ud83d" + " a" * 10**6 + " last"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "Write file", "arguments": arguments}}]}
    record = {
        "tools": [{"name": "Write file"}],
        "messages": [ASKED, call, {"role": "tool", "content": [{"type": "file"}]}],
    }
    text = model.tokenizer.decode(
        Prompter(model.tokenizer, model.template, 1024).tokens(turns_in(tmp_path, [record])[1])
    )
    assert (
        "<function=Write_file>\n<parameter=text>\nfirst a" in text
        and "a last\n" in text
        and '[{"type": "file"}]' in text
    )


def test_a_record_whose_type_is_only_a_category_is_still_a_prompt(tmp_path):
    assert list(map(list, turns_in(tmp_path, [{"type": "reasoning", "question": "Why?"}]))) == [[user("Why?")]]
