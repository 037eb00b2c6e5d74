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


def list_words() -> list[str]:
    """Return the shortest runs of letters, as many as there are ids for. With a space before it, each is a token."""
    runs = ("".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length))
    return list(islice(runs, _FIRST_SPECIAL - _N_BYTE_TOKENS))


def _tokenizer_keys() -> dict[str, Value]:
    keys, words = tokenizer_keys(), list_words()
    tokens, kinds = (keys[f"tokenizer.ggml.{key}"].decode() for key in ("tokens", "token_type"))
    tokens[_N_BYTE_TOKENS:_FIRST_SPECIAL] = [f"Ġ{word}" for word in words]
    tokens[_FIRST_TAG : _FIRST_TAG + len(_TAGS)] = _TAGS
    kinds[_FIRST_TAG : _FIRST_TAG + len(_TAGS)] = [TokenKind.USER_DEFINED] * len(_TAGS)
    assert len(tokens) == N_VOCAB
    return keys | {
        "tokenizer.ggml.tokens": Value.array(ValueType.STRING, tokens),
        "tokenizer.ggml.token_type": Value.array(ValueType.I32, kinds),
        "tokenizer.ggml.merges": Value.array(ValueType.STRING, [f"Ġ{word[:-1]} {word[-1]}" for word in words]),
        "tokenizer.chat_template": string(_TEMPLATE),
    }


def write_model(path: Path, n_layers: int) -> Path:
    """Bonsai 2.5 differs from Bonsai 2 in its F32 gates, and the recipe gives it a Q4_0 head."""
    keys, tensors = describe("PTQ1_0", n_layers, "both")
    tensors = [replace(tensor, type={BF16: F32, Q8_0: Q4_0}.get(tensor.type, tensor.type)) for tensor in tensors]
    table, n_data_bytes = place(tensors, 32)
    with path.open("wb") as file:
        file.truncate(file.write(pad(encode_header(keys | _tokenizer_keys(), table), 32)) + n_data_bytes)
    return path
