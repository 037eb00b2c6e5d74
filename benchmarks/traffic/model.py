"""A sparse file in the shape of Bonsai 2.5, whose vocabulary and template can carry an agent's traffic."""

from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from support.flagship import N_VOCAB, describe, tokenizer_keys

from ggtool.formats.gguf_write import encode_header, pad, place
from ggtool.formats.metadata import Value, ValueType, string
from ggtool.formats.tensors import BF16, F32, Q4_0, Q8_0
from ggtool.formats.vocabulary import TokenKind

_N_BYTE_TOKENS, _FIRST_SPECIAL, _FIRST_TAG = 256, 248_044, 248_058
MAX_WORDS = _FIRST_SPECIAL - _N_BYTE_TOKENS
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% endif %}{# The reply closes this with </think>. #}"""


def list_words(n_words: int = MAX_WORDS) -> list[str]:
    """Return the shortest runs of letters. With a space before it, each is a token."""
    runs = ("".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length))
    return list(islice(runs, n_words))


def _tokenizer_keys(words: list[str]) -> dict[str, Value]:
    keys, first_unused = tokenizer_keys(), _N_BYTE_TOKENS + len(words)
    tokens, kinds = (keys[f"tokenizer.ggml.{key}"].decode() for key in ("tokens", "token_type"))
    tokens[_N_BYTE_TOKENS:first_unused] = [f"Ġ{word}" for word in words]
    kinds[first_unused:_FIRST_SPECIAL] = [TokenKind.UNUSED] * (_FIRST_SPECIAL - first_unused)
    tokens[_FIRST_TAG : _FIRST_TAG + len(_TAGS)] = _TAGS
    kinds[_FIRST_TAG : _FIRST_TAG + len(_TAGS)] = [TokenKind.USER_DEFINED] * len(_TAGS)
    assert len(tokens) == N_VOCAB
    return keys | {
        "tokenizer.ggml.tokens": Value.array(ValueType.STRING, tokens),
        "tokenizer.ggml.token_type": Value.array(ValueType.I32, kinds),
        "tokenizer.ggml.merges": Value.array(ValueType.STRING, [f"Ġ{word[:-1]} {word[-1]}" for word in words]),
        "tokenizer.chat_template": string(_TEMPLATE),
    }


def write_model(path: Path, n_layers: int, n_words: int = MAX_WORDS) -> Path:
    """Bonsai 2.5 differs from Bonsai 2 in its F32 gates, and the recipe gives it a Q4_0 head."""
    keys, tensors = describe("PTQ1_0", n_layers, "both")
    tensors = [replace(tensor, type={BF16: F32, Q8_0: Q4_0}.get(tensor.type, tensor.type)) for tensor in tensors]
    table, n_data_bytes = place(tensors, 32)
    with path.open("wb") as file:
        file.truncate(
            file.write(pad(encode_header(keys | _tokenizer_keys(list_words(n_words)), table), 32)) + n_data_bytes
        )
    return path
