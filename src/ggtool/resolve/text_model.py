"""What it takes to turn a conversation into tokens, without the weights. A worker process gets a copy."""

from dataclasses import dataclass, fields
from functools import cached_property

from ggtool.engine.request import ContextExceededError
from ggtool.engine.settings import Sampling
from ggtool.formats.images import ImageReader
from ggtool.formats.metadata import Metadata
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_cards import ModelCard
from ggtool.text import image_marks
from ggtool.text.chat_template import ChatTemplate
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
        """With nothing built yet."""
        return TextModel(*(getattr(self, field.name) for field in fields(TextModel)))

    def check_prompt_text(self, text: str) -> None:
        """Before it is tokenized, which for megabytes would take seconds and gigabytes."""
        if n_tokens := self.tokenizer.estimate_if_over(image_marks.shown(text), self.n_positions):
            raise ContextExceededError(n_tokens, self.n_positions)

    def room_after(self, n_prompt_tokens: int) -> int:
        if n_prompt_tokens >= self.n_positions:
            raise ContextExceededError(n_prompt_tokens, self.n_positions)
        return self.n_positions - n_prompt_tokens
