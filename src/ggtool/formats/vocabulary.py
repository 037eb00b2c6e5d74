"""What GGUF's `tokenizer.ggml.*` values mean."""

from enum import IntEnum


class TokenKind(IntEnum):
    NORMAL = 1
    CONTROL = 3  # matched only where special tokens are allowed; decoded only on request
    USER_DEFINED = 4  # always matched whole, and decoded as its text
    UNUSED = 5  # padding: never matched, and decoded to nothing


def _qwen_style(letters: str, digits: str) -> str:
    word = f"[{letters}]" if letters != r"\p{L}" else letters
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EACH_DIGIT = r"\p{N}"

# For each value of tokenizer.ggml.pre, the patterns that split text before merging, applied in turn.
SPLIT_PATTERNS = {
    "qwen35": (_qwen_style(r"\p{L}\p{M}", EACH_DIGIT),),
    "qwen2": (_qwen_style(r"\p{L}", EACH_DIGIT),),
    "llama-bpe": (_qwen_style(r"\p{L}", r"\p{N}{1,3}"),),
    "smollm": (EACH_DIGIT, GPT2_PATTERN),
    "gpt-2": (GPT2_PATTERN,),
}
