"""A model's tokenizer, template and defaults, without its weights. A worker process gets a copy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from jinja2 import TemplateError, TemplateSyntaxError

from ggtool.engine.request import ContextExceededError
from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.images import ImageReader, Picture
from ggtool.formats.metadata import Metadata
from ggtool.formats.typed_text import read_typed_file
from ggtool.recipe.files import with_grammar_read
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_cards import ModelCard
from ggtool.text import image_marks
from ggtool.text.chat_template import NAMED_TEMPLATES, ChatTemplate, compile_template
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.tokenizer import Tokenizer

_HUGE = 1 << 23  # characters, or rows of images


@dataclass(frozen=True)
class TextModel:
    alias: str
    metadata: Metadata
    template_source: str | None
    sampling: Sampling
    card: ModelCard
    settings: Settings
    n_vocab: int
    n_slots: int
    n_positions: int  # of a slot
    image_reader: ImageReader | None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.template_source, self.tokenizer)

    @cached_property
    def masks(self) -> TokenMasks:
        return TokenMasks(self.tokenizer, self.n_vocab)

    @property
    def max_tokens(self) -> int:
        return self.settings.n_predict

    def bare(self) -> "TextModel":
        """Return a copy with no tokenizer, template or masks built, which is cheap to pickle."""
        return TextModel(*(getattr(self, field.name) for field in fields(TextModel)))

    def with_tokenizer(self) -> "TextModel":
        """Build the tokenizer now, which takes seconds for a large vocabulary, and return this model."""
        len(self.tokenizer)
        return self

    def check_prompt_text(self, text: str) -> None:
        """Refuse text that cannot fit before it is tokenized, which for megabytes would take seconds and gigabytes."""
        if n_tokens := self.tokenizer.estimate_if_over(image_marks.shown(text), self.n_positions):
            raise ContextExceededError(n_tokens, self.n_positions)

    def check_huge_prompt(self, parts: Sequence[object]) -> None:
        """Refuse texts and pictures that are many windows long, before a template or a list of tokens copies them."""
        if sum(map(len, texts := [part for part in parts if isinstance(part, str)])) > _HUGE:
            self.check_prompt_text("".join(texts))
        if (n_rows := sum(part.n_rows for part in parts if isinstance(part, Picture))) > _HUGE:
            self.room_after(n_rows)

    def room_after(self, n_prompt_tokens: int) -> int:
        if n_prompt_tokens >= self.n_positions:
            raise ContextExceededError(n_prompt_tokens, self.n_positions)
        return self.n_positions - n_prompt_tokens


def _checked_template(source: str, origin: str) -> str:
    try:
        compile_template(source)
    except TemplateError as error:
        line = f" line {error.lineno}:" if isinstance(error, TemplateSyntaxError) else ""
        raise GgtoolError(f"{origin}:{line} not a chat template: {error.message}") from None
    return source


def with_files_read(settings: Settings) -> Settings:
    """Replace the paths of a template, grammar or schema with their contents. A pipe can be read only once."""
    if path := settings.chat_template_file:
        settings = replace(settings, chat_template=_checked_template(read_typed_file(path), path))
    return with_grammar_read(replace(settings, chat_template_file=None))


def template_source(file: Gguf, settings: Settings) -> str | None:
    """Return the chat template that the settings give, or else the file's own."""
    if (given := with_files_read(settings).chat_template) is None:
        return file.metadata.optional("tokenizer.chat_template", str)
    if re.fullmatch(r"[\w.-]+", given) and given not in NAMED_TEMPLATES:
        built_in = " and ".join(NAMED_TEMPLATES)
        raise GgtoolError(f"--chat-template: {given} is not built in; {built_in} are, or give Jinja")
    return _checked_template(NAMED_TEMPLATES.get(given, given), "--chat-template")
