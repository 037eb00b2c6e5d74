"""Ollama's API, through its own Python client."""

import json
import shutil
from datetime import UTC, datetime

import ollama
import pytest
from pydantic import BaseModel
from support.chats import user, xml_call
from support.files import ENCODER, TRUNK, infill_variant
from support.images import noise, read_image, saved
from support.processes import post, wait_until
from support.scripted import scripted_server, threaded_server

from ggtool.recipe.schema import Settings
from ggtool.server.apis.bodies import parse_body
from ggtool.server.apis.ollama.request import GenerateBody

KEY, NAME, N_CTX = "a-secret-key", "tiny:latest", 2048
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def http(flagship_template, tmp_path_factory):
    """The prefix is the one that could be taken for Ollama's own."""
    model = infill_variant(TRUNK, tmp_path_factory.mktemp("ollama") / "m.gguf")
    settings = {"model": str(model), "alias": "tiny", "ctx_size": N_CTX, "mmproj": str(ENCODER), "webui": False}
    settings |= {"chat_template_file": flagship_template, "api_prefix": "/api", "sse_ping_interval": 0.02}
    with scripted_server([KEY], **settings) as client:
        client.base_url, client.headers["x-api-key"] = client.base_url.join("/api/"), KEY
        yield client


def client_of(http, key=KEY):
    return ollama.Client(str(http.base_url), headers={"Authorization": f"Bearer {key}"}, trust_env=False)


@pytest.fixture
def client(http):
    http.script = "Hm.</think>A mill."
    with client_of(http) as client:
        yield client


def weather(city: str, days: int | str | None = None):
    """Tell the weather.

    Args:
        city: Where
    """


def test_it_lists_and_shows_what_apps_look_for(http, client):
    (listed,), shown, (running,) = client.list().models, client.show(NAME), client.ps().models
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (NAME, "qwen35", "PTQ1_0")
    assert listed.size == http.get("/v1/models").json()["data"][0]["meta"]["size"] and len(listed.digest) == 64
    assert shown.capabilities == ["completion", "tools", "thinking", "vision", "insert"] and ".Suffix" in shown.template
    assert shown.modelinfo["qwen35.context_length"] == N_CTX and f"num_ctx {N_CTX}\n" in shown.parameters
    assert (running.model, running.context_length, running.size_vram) == (NAME, N_CTX, 0) and running.size > listed.size
    assert running.expires_at.year > datetime.now().year + 100
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)  # VS Code's minimum
    assert (http.head("/").status_code, http.get("/").status_code) == (200, 404)


def test_a_chat_is_the_same_request_as_openais(http, client):
    messages = [SYSTEM, user("What is it?")]
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.6, "min_p": 0.1, "seed": 3, "stop": ["\n\nQ:"]}
    sampling |= {"repeat_penalty": 1.1, "repeat_last_n": 9, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    theirs = post(http, "/v1/chat/completions", messages=messages, max_tokens=50, reasoning_effort="low", **sampling)
    asked, at_load = http.request_seen, {"num_ctx": 8, "num_gpu": 99, "use_mmap": False, "mirostat": 0}
    reply = client.chat(NAME, messages, think="low", options=sampling | at_load | {"num_predict": 50})
    assert vars(http.request_seen) | {"constraint": None} == vars(asked) | {"constraint": None}
    assert (reply.model, reply.message.thinking, reply.message.content) == (NAME, "Hm.", "A mill.")
    assert (reply.prompt_eval_count, reply.eval_count) == tuple(theirs["usage"].values())[:2]
    assert reply.done_reason == "stop" and reply.total_duration > reply.load_duration + reply.eval_duration > 0


def test_a_stream_adds_up_to_the_whole_reply(client):
    *pieces, last = client.chat(NAME, [user("Hi")], stream=True, logprobs=True, top_logprobs=2)
    assert "".join(piece.message.thinking or "" for piece in pieces) == "Hm." and not any(each.done for each in pieces)
    assert "".join(piece.message.content for piece in pieces) == "A mill." and last.done and not last.message.content
    logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
    assert logprobs == client.chat(NAME, [user("Hi")], logprobs=True, top_logprobs=2).logprobs
    assert len(logprobs) == last.eval_count and len(logprobs[0].top_logprobs) == 2


def test_it_streams_by_default_and_its_pings_are_lines_with_no_text(http, client):
    seen = []
    http.holds = lambda: sum(not (each.response or each.thinking) for each in seen) < 2
    with http.stream("POST", "/api/generate", json={"model": NAME, "prompt": "Hi"}) as response:
        for line in response.iter_lines():
            seen.append(ollama.GenerateResponse(**json.loads(line)))
    assert response.headers["content-type"] == "application/x-ndjson" and {each.model for each in seen} == {NAME}
    assert "".join(each.response for each in seen) == "A mill." and not any(each.done for each in seen[:-1])


def test_it_calls_a_tool_and_reads_the_result(http, client):
    http.script = xml_call(city="02134") + "\n" + xml_call(city="Oslo")
    message = client.chat(NAME, [user("Weather?")], tools=[weather], think=False).message
    assert [call.function.arguments for call in message.tool_calls] == [{"city": "02134"}, {"city": "Oslo"}]
    pieces = list(client.chat(NAME, [user("Weather?")], tools=[weather], think=False, stream=True))
    assert [call for piece in pieces for call in piece.message.tool_calls or ()] == message.tool_calls

    cut = client.chat(NAME, [user("Weather?")], tools=[weather], think=False, options={"num_predict": 45})
    assert cut.done_reason == "length" and not cut.message.tool_calls

    message.tool_calls[1].function.name = "clock"
    results = [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("clock", "weather")]
    client.chat(NAME, [user("Weather?"), message, *results], tools=[weather])
    assert xml_call(city="02134") in http.prompt and "Tell the weather." in http.prompt
    assert "<tool_response>\nWEATHER\n</tool_response>\n<tool_response>\nCLOCK" in http.prompt


def test_it_sends_an_image(http, client):
    file = saved(noise(0))
    for ask in (
        lambda: client.chat(NAME, [user("What is it?") | {"images": [file]}]).message.content,
        lambda: client.generate(NAME, "What is it?", images=[file]).response,
    ):
        assert ask() == "A mill." and [each.digest for each in http.request_seen.images] == [read_image(file).digest]
        assert "user\n<|vision_start|><|vision_end|>What is it?" in http.prompt


def test_it_gets_structured_output_from_a_model_that_would_write_prose(client):
    class Verdict(BaseModel):
        is_a_mill: bool

    reply = client.chat(NAME, [user("Is it?")], format=Verdict.model_json_schema())
    assert Verdict.model_validate_json(reply.message.content) and reply.message.thinking == "Hm."
    assert client.generate(NAME, "Is it?", format="json", raw=True, options={"num_predict": 3}).response[0] == "{"


def test_generate_takes_a_template_a_context_a_raw_prompt_or_a_suffix(http, client):
    first = client.generate(NAME, "One?", system="Be brief.")
    before = post(http, "/apply-template", messages=[SYSTEM, user("One?")])["prompt"]
    assert (http.prompt, first.thinking, first.response) == (before, "Hm.", "A mill.")
    client.generate(NAME, "Two?", context=first.context)
    assert http.prompt.startswith(f"{before}Hm.</think>A mill.<|im_end|><|im_start|>user\nTwo?")
    for fields, prompt in (
        ({"raw": True}, "a = "),
        ({"template": "{{ .Prompt }}"}, "a = "),
        ({"suffix": "\nb"}, "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"),
    ):
        reply = client.generate(NAME, "a = ", **fields)
        assert (http.prompt, reply.response, reply.context) == (prompt, http.script, None)


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda client: client.chat(NAME, [user("a " * N_CTX)], stream=True).send(None), 400, "exceeds the available"),
        (lambda client: client.chat(NAME, [{"role": "me"}]), 400, "messages.0.role: "),
        (lambda client: client.generate(NAME, "a", options={"top_p": 2}), 400, "options.top_p: "),
        (lambda client: client.generate(NAME, "a", options={"typical_p": 0.5}), 400, "options.typical_p: this server"),
        (lambda client: client.generate(NAME, "a", keep_alive="soon"), 400, "keep_alive: it is a number"),
        (lambda client: client.generate(NAME, "a", template="Q: {{ .Prompt }}"), 400, "no Go templates"),
        (lambda client: client.generate(NAME, "a", raw=True, system="b"), 400, "system: it cannot be combined"),
        (lambda client: client.generate(NAME, "a", context=[512]), 400, "context: token id 512"),
        (lambda client: client.pull(NAME), 501, "does not pull"),
        (lambda client: client.create(NAME, from_="a"), 501, "does not create"),
        (lambda client: client.delete(NAME), 501, "does not delete"),
        (lambda client: client.embed(NAME, "a"), 501, "no embeddings"),
    ],
)
def test_a_refusal_is_one_text_that_names_its_cause(client, ask, status, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        ask(client)
    assert refusal.value.status_code == status and words in refusal.value.error


@pytest.mark.parametrize(("path", "words"), [("/v1/embeddings", "no embeddings"), ("/rerank", "no reranking")])
def test_the_other_apis_refuse_embeddings_and_reranking_in_their_own_shape(http, path, words):
    error = http.post(path, json={"input": "a"}).json()["error"]
    assert (error["code"], error["type"]) == (501, "not_supported_error") and words in error["message"]


def test_every_route_needs_the_key(http):
    with client_of(http, "wrong") as client:
        for ask in (client.list, client.ps, lambda: client.show(NAME), lambda: client.chat(NAME, keep_alive=0)):
            with pytest.raises(ollama.ResponseError, match=r"^the API key is missing or wrong"):
                ask()


@pytest.mark.parametrize(
    ("given", "seconds"), [(90, 90), ("1h0m30s", 3630), ("1.5m", 90), ("250ms", 0.25), ("0", 0), ("-1m", float("inf"))]
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert parse_body(json.dumps({"keep_alive": given}).encode(), GenerateBody).idle_seconds == seconds


def test_a_folders_model_is_described_unloaded_and_stays_for_as_long_as_keep_alive_says(tmp_path):
    shutil.copy(TRUNK, tmp_path / "tiny.gguf")
    (tmp_path / "tiny.toml").write_text("ctx_size = 256", "utf-8")
    (tmp_path / "broken.toml").write_text("ctx_sise = 1", "utf-8")
    settings = Settings(models_dir=str(tmp_path), backend="cpu", threads=1, spec_type="none", sse_ping_interval=0.05)
    with threaded_server(settings) as http, client_of(http) as client:
        assert http.get("/api/tags", headers={"origin": "https://other.example"}).status_code == 403
        assert [(each.model, each.size > 0) for each in client.list().models] == [("broken:latest", 0), (NAME, 1)]
        (tmp_path / "tiny.toml").write_text("ctx_size = 512", "utf-8")
        assert (unloaded := client.show(NAME)).modelinfo["qwen35.context_length"] == 512
        for name, words in (("broken", "did you mean 'ctx_size'"), ("other", "status code: 404")):
            with pytest.raises(ollama.ResponseError, match=words):
                client.show(name)
        assert client.generate(NAME, keep_alive=0).done_reason == "unload"
        assert not any(model.facts for model in http.router.models())

        *pings, last = client.chat(NAME, keep_alive="1h", stream=True)
        assert last.done_reason == "load" and {(each.model, each.message.content) for each in pings} == {(NAME, "")}
        assert 0 < (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds() <= 3600
        assert client.show(NAME) == unloaded
        theirs = post(http, "/v1/chat/completions", model=NAME, messages=[user("Hi")], max_tokens=9, seed=1)
        reply = client.chat(NAME, [user("Hi")], options={"num_predict": 9, "seed": 1}, keep_alive=0)
        assert reply.message.content == theirs["choices"][0]["message"]["content"] != ""
        wait_until(lambda: not client.ps().models)
