"""Images on each API, through the official SDKs."""

import base64
import re
from concurrent.futures import Future

import pytest
from support.chats import WEATHER, user
from support.files import ENCODER
from support.images import FILES, GOLDEN, as_base64, data_url, noise, read_image, saved
from support.processes import post, wait_until
from support.scripted import scripted_server

from ggtool.text.image_marks import IMAGE_ROW

FIRST, SECOND = saved(noise(0, 128, 96)), saved(noise(1, 256, 256))
CHAT = "/v1/chat/completions"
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


BAD_PARTS = {
    "opens no address or file": [image_part(ENCODER.as_uri()), {"type": "input_image", "file_id": "a"}, image_part("")],
    "not valid base64": [image_part("data:image/png;base64,é*")],
    "not a PNG, JPEG, GIF or WebP": [image_part(data_url(file)) for file in (b"<!doctype html>", b"<svg/>", b"")],
    "damaged": [image_part(data_url(FIRST[:900]))],
    "reads only text and images": [{"type": "input_audio"}],
}


@pytest.mark.parametrize("problem", BAD_PARTS)
def test_a_bad_image_is_a_400_in_the_newest_user_message_and_elsewhere_a_placeholder(http, problem):
    own_address = [image_part(str(http.base_url.join("/health")))] * ("address" in problem)
    for part in BAD_PARTS[problem] + own_address:
        content = [image_part(data_url(FIRST)), part]
        reply = http.post(CHAT, json={"messages": [user("a"), user(content)]})
        error = reply.json()["error"]["message"]
        assert reply.status_code == 400 and error.startswith("messages.1.content.1") and problem in error
        post(http, CHAT, messages=[user(content), {"role": "tool", "content": content}], max_tokens=1)
        assert len(re.findall(rf"\[\w+ omitted: [^]]*{problem}", http.prompt)) == len(http.request_seen.images) == 2


def test_an_image_in_a_system_message_is_a_placeholder(http):
    post(http, CHAT, messages=[{"role": "system", "content": [image_part(data_url(FIRST))]}, user("a")], max_tokens=1)
    assert "omitted: a system message cannot hold an image]" in http.prompt and not http.request_seen.images


def test_a_computer_calls_screenshot_is_an_image(http):
    screenshot = {"type": "computer_screenshot", "image_url": data_url(FIRST)}
    items = [
        {"type": "computer_call", "call_id": "a", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "a", "output": screenshot},
    ]
    post(http, "/v1/responses", input=items, max_output_tokens=1)
    assert f"<tool_response>\n{AN_IMAGE}\n</tool_response>" in http.prompt and len(http.request_seen.images) == 1


def test_twelve_screenshots_of_megabytes_are_served(http):
    large = [image_part(data_url(saved(noise(seed, 32, 32)) + bytes(2_300_000))) for seed in range(12)]
    post(http, CHAT, messages=[user(large)], max_tokens=1)
    assert len(http.request_seen.images) == 12 and wait_until(lambda: http.router.intake.n_bytes == 0)


def test_only_the_window_limits_the_number_of_images(http):
    counts = [
        post(http, f"{CHAT}/input_tokens", messages=[user([image_part(data_url(FIRST))] * n)]) for n in (0, 1, 999)
    ]
    none, one, many = (count["input_tokens"] for count in counts)
    assert many - none == 999 * (one - none) > 0


def test_images_count_against_the_context(http):
    reply = http.post(CHAT, json={"messages": [user([image_part(data_url(SECOND))] * 64)]})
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
