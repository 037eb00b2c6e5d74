import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.files import TRUNK

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, string
from ggtool.text.tokenizer import Tokenizer

METADATA = read_gguf(TRUNK).metadata
TINY = Tokenizer(METADATA)
IM_END, THINK = 508, 510


def variant(**keys):
    return Tokenizer(
        Metadata("test", METADATA.values | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    )


def test_tokens_match_llama_cpps_recorded_cases(shared):
    path = shared / "golden/ggml-vocab-qwen35.gguf"
    tokenizer = Tokenizer(read_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) == 50
    assert [tokenizer.encode(text, parse_special=False) for text in texts] == expected
    assert [tokenizer.decode(tokens) for tokens in expected] == texts


@given(st.text())
def test_any_text_survives_a_round_trip(text):
    assert TINY.decode(TINY.encode(text)) == text


@pytest.mark.parametrize(
    ("pre", "text", "n_tokens"),
    [
        ("qwen35", "e\u0301", 2),
        ("qwen2", "e\u0301", 3),
        ("qwen2", "12", 2),
        ("llama-bpe", "12", 1),
        ("smollm", "12", 2),
    ],
)
def test_split_patterns_decide_what_can_merge(pre, text, n_tokens):
    tokens = METADATA.get_list("tokenizer.ggml.tokens", str)
    tokens[256:258] = "eÌ", "12"  # "e" and the first byte of a combining acute accent
    merges = Value.array(ValueType.STRING, ["e Ì", "1 2"])
    assert (
        len(variant(pre=string(pre), tokens=Value.array(ValueType.STRING, tokens), merges=merges).encode(text))
        == n_tokens
    )


def test_control_tokens_are_matched_only_where_allowed():
    text = "a<|im_end|><think>"
    assert TINY.encode(text) == [97, IM_END, THINK]
    as_text = TINY.encode(text, parse_special=False)
    assert IM_END not in as_text and as_text[-1] == THINK and TINY.decode(as_text) == text
    assert TINY.encode(TINY.as_text(text)) == as_text
    assert TINY.end_ids == {506, IM_END}


def test_a_huge_text_is_judged_by_its_start(monkeypatch):
    tokenizer, text = TINY, "The mill is north of the river. " * 100_000
    n_tokens, encode, lengths = len(tokenizer.encode(text)), tokenizer.encode, []
    assert tokenizer.estimate_if_over(text, n_tokens) is None
    monkeypatch.setattr(tokenizer, "encode", lambda piece: lengths.append(len(piece)) or encode(piece))
    assert tokenizer.estimate_if_over(text, 4096) == pytest.approx(n_tokens, rel=0.001)
    assert sum(lengths) < len(text) / 10


def test_bos_is_added_once_and_only_for_models_that_want_it():
    wanting = variant(add_bos_token=boolean(True))
    assert TINY.encode("a", add_bos=True) == wanting.encode("a") == [97]
    assert wanting.encode("a", add_bos=True) == wanting.encode("<|endoftext|>a", add_bos=True) == [506, 97]
