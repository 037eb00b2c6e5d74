"""What it takes to turn a conversation into tokens, without the weights. A worker process gets a copy."""

import re
from dataclasses import dataclass, fields
from functools import cached_property

from jinja2 import TemplateError, TemplateSyntaxError

from ggtool import system
from ggtool.engine.request import ContextExceededError
from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.images import ImageReader
from ggtool.formats.metadata import Metadata
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_cards import ModelCard
from ggtool.text import image_marks
from ggtool.text.chat_template import NAMED_TEMPLATES, ChatTemplate, compile_template
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.tokenizer import Tokenizer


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

    def check_prompt_text(self, text: str) -> None:
        """Refuse text that cannot fit before it is tokenized, which for megabytes would take seconds and gigabytes."""
        if n_tokens := self.tokenizer.estimate_if_over(image_marks.shown(text), self.n_positions):
            raise ContextExceededError(n_tokens, self.n_positions)

    def room_after(self, n_prompt_tokens: int) -> int:
        if n_prompt_tokens >= self.n_positions:
            raise ContextExceededError(n_prompt_tokens, self.n_positions)
        return self.n_positions - n_prompt_tokens


def read_typed_file(path: str) -> str:
    """Read a text file that a flag names, such as a template or a grammar."""
    try:
        return system.expand_home(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GgtoolError(f"{path}: it must be saved as UTF-8") from None


def template_source(file: Gguf, settings: Settings) -> str | None:
    """Return the chat template that the settings give, or else the file's own."""
    if path := settings.chat_template_file:
        source = read_typed_file(path)
    elif given := settings.chat_template:
        path, source = "--chat-template", NAMED_TEMPLATES.get(given, given)
        if re.fullmatch(r"[\w.-]+", source):
            raise GgtoolError(f"{path}: {given} is not built in; {' and '.join(NAMED_TEMPLATES)} are, or give Jinja")
    else:
        return file.metadata.optional("tokenizer.chat_template", str)
    try:
        compile_template(source)
    except TemplateError as error:
        line = f" line {error.lineno}:" if isinstance(error, TemplateSyntaxError) else ""
        raise GgtoolError(f"{path}:{line} not a chat template: {error.message}") from None
    return source
