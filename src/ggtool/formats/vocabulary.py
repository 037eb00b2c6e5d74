"""What GGUF's `tokenizer.ggml.*` values mean."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ggtool.formats.metadata import Metadata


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


class InfillTokens(NamedTuple):
    """The tokens with which a model fills in the middle of a text."""

    prefix: int
    suffix: int
    middle: int
    padding: int | None
    repository: int | None  # before a project's name
    file: int | None  # before a file's name


# For each of those, its names in a header, and then its usual spellings, since most headers name none.
_INFILL = (
    (("fim_pre", "prefix"), ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>")),
    (("fim_suf", "suffix"), ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>")),
    (("fim_mid", "middle"), ("<|fim_middle|>", "<fim_middle>", "<fim-middle>")),
    (("fim_pad",), ("<|fim_pad|>", "<fim_pad>", "<fim-pad>")),
    (("fim_rep",), ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>")),
    (("fim_sep",), ("<|file_sep|>",)),
)


def infill_tokens(metadata: Metadata, texts: Sequence[str]) -> InfillTokens | None:
    """Find the tokens in a vocabulary. Without all of the first three, a model cannot fill in."""
    wanted = {spelling for _, spellings in _INFILL for spelling in spellings}
    spelt = {text: token for token, text in enumerate(texts) if text in wanted}

    def find(roles: Sequence[str], spellings: Sequence[str]) -> int | None:
        named = [metadata.optional(f"tokenizer.ggml.{role}_token_id", int) for role in roles]
        found = (token for token in (*named, *map(spelt.get, spellings)) if token is not None)
        return next((token for token in found if 0 <= token < len(texts)), None)

    prefix, suffix, middle, *others = (find(*names) for names in _INFILL)
    return None if prefix is None or suffix is None or middle is None else InfillTokens(prefix, suffix, middle, *others)
