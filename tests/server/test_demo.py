"""The demo recipe on the real SmolLM2-135M-Instruct. The first run downloads 270 MB."""

import os

import openai
from support.processes import ggtool, server

QUESTION = "What is the capital of France?"


def test_the_demo_answers_and_starts_again_offline():
    with (
        server("--recipe", "demo") as http,
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as sdk,
    ):
        reply = sdk.chat.completions.create(
            model="demo", messages=[{"role": "user", "content": QUESTION}], seed=1, max_tokens=100
        )
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"

    again = ggtool("chat", "--recipe", "demo", "--seed", 1, input=QUESTION, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert again.stdout == reply.choices[0].message.content + "\n"
    assert "converting" not in again.stderr
