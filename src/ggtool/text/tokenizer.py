"""Byte-level BPE, as a GGUF file describes it."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import compress, count

from tokenizers import Regex, pre_tokenizers
from tokenizers import Tokenizer as Pipeline
from tokenizers.models import BPE

from ggtool.formats.metadata import Metadata
from ggtool.formats.vocabulary import SPLIT_PATTERNS, TokenKind, infill_tokens

# Control tokens that end a reply, although a header names only one of them.
_END_MARKERS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# Put inside a control token's text to keep it text. A lone surrogate is in no valid input.
_BREAK = "\udfff"
_ESCAPED_BREAK = re.compile(r"\\\\|\\ud[89ab]..\\udfff|(\\udfff)")
_PIECE_CHARACTERS = 1 << 18


class _Marked(str):
    def __repr__(self) -> str:
        """A template may print a mapping, and the mark must not become six characters of text."""
        return Tokenizer.with_marks_unescaped(super().__repr__())


def _alphabet() -> str:
    """GPT-2's character for each byte: itself if it is visible, else the next one from U+0100."""
    spare = iter(range(256, 512))
    return "".join(chr(b if 33 <= b < 127 or (b > 160 and b != 173) else next(spare)) for b in range(256))


_BYTE_OF = {character: bytes([byte]) for byte, character in enumerate(_alphabet())}


@lru_cache(maxsize=1 << 15)
def _bytes_of(text: str) -> bytes:
    return b"".join(_BYTE_OF.get(character) or character.encode() for character in text)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, as its one group."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        model, pre = metadata.get("tokenizer.ggml.model", str), metadata.get("tokenizer.ggml.pre", str, "none")
        if model != "gpt2" or pre not in SPLIT_PATTERNS:
            raise metadata.error(
                f"the tokenizer {model!r}, split as {pre!r}, is not supported; "
                f"'gpt2' is, split as {', '.join(SPLIT_PATTERNS)}"
            )
        self._texts = metadata.get_list("tokenizer.ggml.tokens", str)
        self._kinds = metadata.get_list("tokenizer.ggml.token_type", int, [TokenKind.NORMAL.value] * len(self))
        if len(self._kinds) != len(self):
            raise metadata.error(f"tokenizer.ggml.token_type has {len(self._kinds)} entries for {len(self)} tokens")
        self.infill = infill_tokens(metadata, self._texts)
        for token in self.infill or ():  # some files call these user-defined, and then any text could spell them
            if token is not None and self._kinds[token] == TokenKind.USER_DEFINED:
                self._kinds[token] = TokenKind.CONTROL

        controls, user_defined = self._of_kind(TokenKind.CONTROL), self._of_kind(TokenKind.USER_DEFINED)
        self._specials, self._control_texts = controls | user_defined, list(controls)
        self._longest_control = max(map(len, controls), default=0)
        self._controls, self._user_defined, self._any_special = map(_any_of, (controls, user_defined, self._specials))
        self.bos, self.eos = self._named_id(metadata, "bos"), self._named_id(metadata, "eos")
        self.adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, pre == "llama-bpe")
        ends = {self.eos, self._named_id(metadata, "eot"), *map(self._specials.get, _END_MARKERS)}
        if self.infill:  # a model that goes on to another file has finished this one
            ends |= {self.infill.padding, self.infill.repository, self.infill.file}
        self.end_ids = frozenset(token for token in ends if token is not None)

        merges = [merge.partition(" ")[::2] for merge in metadata.get_list("tokenizer.ggml.merges", str)]
        try:
            pipeline = Pipeline(
                BPE(self._of_kind(TokenKind.NORMAL), merges, byte_level=True, ignore_merges=pre == "llama-bpe")
            )
            pipeline.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(p)) for p in SPLIT_PATTERNS[pre]]
            )
            self._bpe = pipeline.compile()
        except Exception as error:  # the library raises nothing narrower
            raise metadata.error(f"the tokenizer's vocabulary and merges do not agree: {error}") from None

    def __len__(self) -> int:
        return len(self._texts)

    def _of_kind(self, wanted: TokenKind) -> dict[str, int]:
        tokens = compress(count(), map(wanted.__eq__, self._kinds))
        return {text: token for token in tokens if (text := self._texts[token])}

    def _named_id(self, metadata: Metadata, role: str) -> int | None:
        token = metadata.optional(f"tokenizer.ggml.{role}_token_id", int)
        if token is not None and not 0 <= token < len(self):
            raise metadata.error(f"tokenizer.ggml.{role}_token_id is {token}, outside the vocabulary of {len(self)}")
        return token

    @cached_property
    def _fragments(self) -> tuple[set[str], set[str], str]:
        """The starts of control tokens, their ends, and all of their texts."""
        cuts = [(text[:cut], text[cut:]) for text in self._control_texts for cut in range(1, len(text))]
        return {start for start, _ in cuts}, {end for _, end in cuts}, _BREAK.join(self._control_texts)

    def as_text(self, text: str) -> str:
        """Mark `text` so that `encode` finds no control token in it, or made of it and what is put around it.

        The marks are inside its white space, which a template may trim. A plain word gets none: templates
        compare such words, and some build control tokens from a role.
        """
        marked = self._controls.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)
        core, (starts, ends, texts) = marked.strip(), self._fragments
        sizes = range(1, min(len(core), self._longest_control) + 1)
        if not core.replace("_", "").isalnum():
            head = any(core[:size] in ends for size in sizes)
            tail = any(core[-size:] in starts for size in sizes) or (len(core) in sizes and core in texts)
            if head or tail:
                marked = marked.replace(core, _BREAK * head + core + _BREAK * tail, 1)
        return text if len(marked) == len(text) else _Marked(marked)

    @staticmethod
    def unmarked(text: str) -> str:
        return text.replace(_BREAK, "")

    @staticmethod
    def with_marks_unescaped(escaped: str) -> str:
        return _ESCAPED_BREAK.sub(lambda found: _BREAK if found[1] else found[0], escaped)

    def encode(self, text: str, add_bos: bool = False, parse_special: bool = True) -> list[int]:
        """`add_bos` adds it only for models that want one, and never twice."""
        tokens: list[int] = []
        # The odd pieces are the matches.
        for index, piece in enumerate((self._any_special if parse_special else self._user_defined).split(text)):
            if index % 2:
                tokens.append(self._specials[piece])
            elif piece:
                tokens += self._bpe.encode(self.unmarked(piece)).ids
        if add_bos and self.adds_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def estimate_if_over(self, text: str, n_tokens: int) -> int | None:
        """A very long text's tokens, judged from its start, if that alone has well over `n_tokens`."""
        n_counted = 0
        for end in range(_PIECE_CHARACTERS, len(text) // 2, _PIECE_CHARACTERS):
            n_counted += len(self.encode(text[end - _PIECE_CHARACTERS : end]))
            if n_counted > 1.25 * n_tokens + 1024:  # each cut may add a few
                return n_counted * len(text) // end
        return None

    def piece(self, token: int, show_control: bool = True) -> bytes:
        # An embedding may have more rows than there are tokens.
        kind = self._kinds[token] if token < len(self) else TokenKind.UNUSED
        if kind == TokenKind.NORMAL:
            return _bytes_of(self._texts[token])
        is_shown = kind == TokenKind.USER_DEFINED or (kind == TokenKind.CONTROL and show_control)
        return self._texts[token].encode() if is_shown else b""

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.decode([token])
