"""A model that is ready to answer: its engine, chat template and default sampling."""

import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property

from jinja2 import TemplateError, TemplateSyntaxError

from ggtool import system
from ggtool.engine.cache.disk.identity import stamps_of
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES, parse_value
from ggtool.resolve.model_cards import card_for, default_sampling
from ggtool.resolve.model_file import open_draft_file
from ggtool.resolve.preflight import naming_the_nearest_recipe
from ggtool.resolve.text_model import TextModel
from ggtool.resolve.vision import engine_settings, image_reader, open_encoder
from ggtool.text.chat_template import NAMED_TEMPLATES, compile_template
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel(TextModel):
    file: Gguf
    engine: Engine

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer


def read_typed_file(path: str) -> str:
    try:
        return system.expand_home(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GgtoolError(f"{path}: it must be saved as UTF-8") from None


def template_source(file: Gguf, settings: Settings) -> str | None:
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


def _with_files_read(settings: Settings) -> Settings:
    if settings.grammar_file:
        settings = replace(settings, grammar=read_typed_file(settings.grammar_file))
    if path := settings.json_schema_file:
        try:
            settings = replace(settings, json_schema=parse_value(TYPES["json_schema"], read_typed_file(path)))
        except ValueError as error:
            raise GgtoolError(f"{path}: not a JSON schema: {error}") from None
    return settings


def load_model(file: Gguf, settings: Settings) -> LoadedModel:
    settings, card = _with_files_read(settings), card_for(file, settings)
    sampling, source = default_sampling(file, settings, card), template_source(file, settings)
    draft_file, encoder = open_draft_file(settings), open_encoder(settings)
    stamps = stamps_of(file, draft_file)
    with naming_the_nearest_recipe(file, settings):
        engine = load_engine(file, engine_settings(settings, encoder), draft_file=draft_file)
    engine.cache_on_disk(settings.cache_disk, stamps)
    capacity = engine.capacity
    log.info(
        "%s on %s: %d x %d positions, %d of them in the fast tier; %s",
        *(
            file.path.name,
            engine.backend.description,
            capacity.n_slots,
            capacity.n_positions,
            engine.plan.kv_vram_cells,
        ),
        engine.drafting,
    )
    sizes = (engine.arch.n_vocab, capacity.n_slots, capacity.n_positions)
    alias, reader = settings.alias or file.path.name, image_reader(settings, encoder)
    return LoadedModel(alias, file.metadata, source, sampling, card, settings, *sizes, reader, file, engine)
