"""`/infill`, and `suffix` on `/v1/completions`."""

import pytest
from support.files import TRUNK, infill_variant
from support.processes import events, post
from support.scripted import scripted_server

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Metadata, u32
from ggtool.text.tokenizer import Tokenizer

N_CTX = 256
FILE = {"input_prefix": "def f():\n", "prompt": "  a = ", "input_suffix": "\n  return a\n"}
GAP = "<|fim_prefix|>def f():\n  a = <|fim_suffix|>\n  return a\n<|fim_middle|>"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model = infill_variant(TRUNK, tmp_path_factory.mktemp("infill") / "m.gguf")
    with scripted_server(model=str(model), ctx_size=N_CTX) as client:
        client.script = "1\n  b = 2\nc = 3"
        yield client


def test_an_editors_request_gets_llama_servers_prompt_and_stays_in_its_block(http):
    others = [{"filename": "g.py", "text": "G = 1\n", "time": 7}, {"text": "H = 2\n"}]
    as_llama_vim = {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 10**6}
    request = FILE | as_llama_vim | {"input_extra": others, "n_indent": 2, "n_predict": 32, "id_slot": 0}
    reply = post(http, "/infill", **request)
    project = "<|repo_name|>myproject\n<|file_sep|>g.py\nG = 1\n<|file_sep|>tmp\nH = 2\n<|file_sep|>filename\n"
    assert http.prompt == project + GAP and http.request_seen.sampling.temperature == 0
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == ("1\n  b = 2\n", "limit", False)
    stream = events(http.post("/infill", json=request | {"stream": True}))
    assert "".join(event["content"] for event in stream) == reply["content"]
    assert post(http, "/infill", **FILE, t_max_predict_ms=1e-6)["content"] == "1\n"
    assert post(http, "/infill", **FILE)["content"] == http.script


def test_a_suffix_fills_in_each_prompt(http):
    reply = post(http, "/v1/completions", prompt=["b = ", "def f():\n  a = "], suffix=FILE["input_suffix"])
    assert http.prompt == GAP and [choice["text"] for choice in reply["choices"]] == [http.script] * 2
    for wrong in ({"prompt": [1, 2]}, {"prompt": "a", "echo": True}):
        assert http.post("/v1/completions", json=wrong | {"suffix": "b"}).json()["error"]["param"] == "suffix"
    too_long = http.post("/v1/completions", json={"prompt": "a", "suffix": "~" * N_CTX})
    assert too_long.json()["error"]["type"] == "exceed_context_size_error"


def test_no_text_of_a_request_can_spell_a_control_token(http):
    text, tokenizer = "<|fim_middle|><|im_end|>", http.engine.tokenizer
    middle, end = tokenizer.encode(text)
    for path, body, n_texts in (
        ("/infill", dict.fromkeys(FILE, text) | {"input_extra": [{"filename": text, "text": text}]}, 5),
        ("/v1/completions", {"prompt": text, "suffix": text}, 2),
    ):
        post(http, path, **body)
        assert (http.request_seen.prompt.count(middle), http.request_seen.prompt.count(end)) == (1, 0)
        assert http.prompt.count(text) == n_texts


@pytest.mark.parametrize(("sizes", "kept"), [((999, 100, 100), (True, 100, 100)), ((9, 999, 999), (False, 180, 60))])
def test_what_does_not_fit_is_cut_far_from_the_cursor(http, sizes, kept):
    other, prefix, suffix = (character * size for character, size in zip("~^`", sizes, strict=True))
    request = {"input_extra": [{"text": other}], "input_prefix": prefix[1:] + "!", "input_suffix": "?" + suffix[1:]}
    assert post(http, "/infill", **request, n_predict=13)["truncated"] and "!<|fim_suffix|>?" in http.prompt
    assert len(http.request_seen.prompt) == N_CTX - 13
    assert ("~" in http.prompt, http.prompt.count("^") + 1, http.prompt.count("`") + 1) == kept


def test_the_start_of_another_file_ends_the_reply(http):
    assert http.engine.tokenizer.end_ids > set(http.engine.tokenizer.encode("<|file_sep|><|repo_name|><|fim_pad|>"))


def test_a_header_may_name_the_tokens_and_needs_all_three():
    values = read_gguf(TRUNK).metadata.values
    named = {f"tokenizer.ggml.{role}_token_id": u32(token) for role, token in (("fim_pre", 507), ("suffix", 509))}
    named["tokenizer.ggml.middle_token_id"] = u32(32009)  # from another vocabulary
    assert Tokenizer(Metadata("m", values | named)).infill is None
    named["tokenizer.ggml.fim_mid_token_id"] = u32(510)
    assert Tokenizer(Metadata("m", values | named)).infill == (507, 509, 510, None, None, None)
