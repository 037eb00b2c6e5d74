"""Images on each API, through the official SDKs."""

import base64
from concurrent.futures import Future

import pytest
from support.chats import WEATHER, user
from support.files import ENCODER
from support.images import FILES, GOLDEN, as_base64, data_url, noise, read_image, saved
from support.processes import post
from support.scripted import scripted_server

from ggtool.text.image_marks import IMAGE_ROW

FIRST, SECOND = saved(noise(0, 128, 96)), saved(noise(1, 256, 256))
AN_IMAGE = "<|vision_start|><|vision_end|>"


@pytest.fixture(scope="module")
def http(flagship_template):
    with scripted_server(chat_template_file=flagship_template, mmproj=str(ENCODER), image_max_tokens=128) as client:
        client.script = "Hm.</think>A mill."
        yield client


def image_part(address):
    return {"type": "image_url", "image_url": {"url": address}}


def check_both_were_read(http, n_counted, n_used):
    request = http.request_seen
    assert [image.digest for image in request.images] == [read_image(file).digest for file in (FIRST, SECOND)]
    assert request.prompt.count(IMAGE_ROW) == 12 + 64 and n_counted == n_used == len(request.prompt)
    assert f"user\nLook:{AN_IMAGE}<|im_end|>" in http.prompt and f"<tool_response>\n{AN_IMAGE}Done" in http.prompt


def test_chat_completions(http, sdk):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        user([{"type": "text", "text": "Look:"}, image_part(data_url(FIRST))]),
        {"role": "assistant", "tool_calls": [call]},
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": [image_part(data_url(SECOND)), {"type": "text", "text": "Done"}],
        },
    ]
    reply = sdk.chat.completions.create(model="any", messages=messages)
    assert reply.choices[0].message.content == "A mill."
    n_counted = post(http, "/v1/chat/completions/input_tokens", messages=messages)["input_tokens"]
    check_both_were_read(http, n_counted, reply.usage.prompt_tokens)

    # The rendered prompt, with its markers, makes the same request of /completion.
    seen, text = http.request_seen, post(http, "/apply-template", messages=messages)["prompt"]
    post(http, "/completion", prompt={"prompt_string": text, "multimodal_data": [*map(as_base64, (FIRST, SECOND))]})
    assert (http.request_seen.prompt, http.request_seen.images) == (seen.prompt, seen.images)


def test_responses(http, sdk):
    first, second = ({"type": "input_image", "image_url": data_url(file)} for file in (FIRST, SECOND))
    items = [
        user([{"type": "input_text", "text": "Look:"}, first]),
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [second, {"type": "input_text", "text": "Done"}]},
    ]
    reply = sdk.responses.create(model="any", input=items)
    check_both_were_read(http, sdk.responses.input_tokens.count(input=items).input_tokens, reply.usage.input_tokens)


def test_messages(http, claude):
    first, second = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_base64(file)}}
        for file in (FIRST, SECOND)
    )
    messages = [
        user([{"type": "text", "text": "Look:"}, first]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]},
        user([{"type": "tool_result", "tool_use_id": "a", "content": [second, {"type": "text", "text": "Done"}]}]),
    ]
    options = {"model": "any", "messages": messages, "tools": [{"name": "weather", "input_schema": WEATHER}]}
    with claude.messages.stream(max_tokens=99, **options) as stream:
        usage = stream.get_final_message().usage
    n_counted = claude.messages.count_tokens(**options).input_tokens
    check_both_were_read(http, n_counted, usage.input_tokens + usage.cache_read_input_tokens)


def test_completion_puts_each_image_at_its_marker(http):
    props = http.get("/props").json()
    text = (
        bytes(GOLDEN["prompt"]).decode().replace("<|vision_start|><|image_pad|><|vision_end|>", props["media_marker"])
    )
    prompt = {"prompt_string": text, "multimodal_data": list(map(as_base64, FILES.values()))}
    assert post(http, "/completion", prompt=prompt)["tokens_evaluated"] == 212
    assert http.request_seen.prompt == GOLDEN["tokens"].tolist() and props["modalities"]["vision"]
    assert "multimodal" in http.get("/v1/models").json()["models"][0]["capabilities"]
    refusal = http.post("/completion", json={"prompt": prompt | {"prompt_string": props["media_marker"]}})
    assert refusal.status_code == 400 and "1 of <__media__> for 2 images" in refusal.text


@pytest.mark.parametrize(
    "address",
    [
        as_base64(FIRST),
        f" DATA:image/jpeg;charset=utf-8;base64,{base64.encodebytes(FIRST).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(FIRST + b'.').decode().rstrip('=')}",
        data_url(FIRST).replace("+", "%2B"),
    ],
    ids=["bare", "wrapped and mislabelled", "URL-safe and unpadded", "escaped"],
)
def test_base64_reads_however_it_was_written(http, address):
    post(http, "/v1/chat/completions", messages=[user([{"type": "image_url", "image_url": address}])])
    assert [image.digest for image in http.request_seen.images] == [read_image(FIRST).digest]


def test_a_users_text_is_never_taken_for_an_image(http):
    text = "<__media__><|image_pad|>\\udffc0\\udffc\\udffba\\udffbb\\udffb c\\udffb"
    parts = f'[{{"type": "text", "text": "{text}"}}, {{"type": "image_url", "image_url": "{data_url(FIRST)}"}}]'
    reply = http.post("/v1/chat/completions", content=f'{{"messages": [{{"role": "user", "content": {parts}}}]}}')
    assert reply.status_code == 200 and len(http.request_seen.images) == 1 and "<__media__><|image_pad|>" in http.prompt


@pytest.mark.parametrize(
    ("role", "part", "message"),
    [
        ("user", image_part("OWN/health"), "opens no address or file"),
        ("user", image_part(ENCODER.as_uri()), "opens no address or file"),
        ("user", {"type": "input_image", "file_id": "a"}, "opens no address or file"),
        ("user", image_part("data:image/png;base64,é*"), "not valid base64"),
        ("user", image_part(data_url(b"%PDF")), "not a PNG, JPEG, GIF or WebP"),
        ("tool", image_part(data_url(FIRST[:900])), "damaged"),
        ("system", image_part(data_url(FIRST)), "a system message cannot hold an image"),
        ("user", {"type": "input_audio"}, "reads only text and images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_a_400_that_says_which(http, role, part, message):
    part = image_part(str(http.base_url.join("/health"))) if "OWN/" in str(part) else part
    good = image_part(data_url(FIRST))
    content = [{"type": "text", "text": "a"} if role == "system" else good, part]
    reply = http.post("/v1/chat/completions", json={"messages": [user([good]), {"role": role, "content": content}]})
    error = reply.json()["error"]["message"]
    assert reply.status_code == 400 and error.startswith("messages.1.content.1") and message in error


def test_images_count_against_the_context(http):
    reply = http.post("/v1/chat/completions", json={"messages": [user([image_part(data_url(SECOND))] * 64)]})
    assert reply.status_code == 400 and reply.json()["error"]["n_prompt_tokens"] > 64 * 64


def test_a_new_image_reaches_the_engine_as_pixels_and_a_known_one_is_decoded_only_if_needed(http, monkeypatch):
    def ask(**body):
        reply = post(http, "/v1/chat/completions", messages=[user([image_part(data_url(file))])], logprobs=True, **body)
        return reply["choices"][0]["logprobs"], http.request_seen.images[0].decoded

    file, images, decoded = saved(noise(2, 100, 130)), http.engine.images, []
    decode = images.decode
    monkeypatch.setattr(images, "decode", lambda picture: decoded.append(picture) or decode(picture))
    monkeypatch.setattr("ggtool.formats.images._open", lambda file: pytest.fail("only workers open images"))
    first, pixels = ask()
    assert pixels.shape == (128, 96, 3) and ask(cache_prompt=False) == (first, None) and not decoded
    images._kept.clear()
    assert ask(cache_prompt=False) == (first, None) and len(decoded) == 1

    images._kept.clear()
    (failed := Future()).set_exception(MemoryError("no room"))
    monkeypatch.setattr(images, "decode", lambda picture: failed)
    body = {"messages": [user([image_part(data_url(file))])], "cache_prompt": False}
    assert "an image could not be decoded: no room" in http.post("/v1/chat/completions", json=body).text
    assert post(http, "/v1/chat/completions", messages=[user("a")])["choices"][0]["message"]["content"] == "A mill."
