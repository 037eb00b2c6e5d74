"""A model that is ready to answer: its engine, chat template and default sampling."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.prepare.model_file import open_draft_file
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES, parse_value
from ggtool.text.chat_template import ChatTemplate, compile_template
from ggtool.text.grammars.token_masks import TokenMasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    file: Gguf
    alias: str
    engine: Engine
    template: ChatTemplate
    sampling: Sampling
    settings: Settings
    masks: TokenMasks

    @property
    def max_tokens(self) -> int:
        return self.settings.n_predict


def _default_sampling(file: Gguf, settings: Settings) -> Sampling:
    chosen: dict[str, Any] = {}
    for name in (option.name for option in fields(Sampling)):
        key = "temp" if name == "temperature" else name
        if key not in TYPES:
            continue
        if (value := getattr(settings, key)) is not None:
            chosen[name] = value
        elif stored := file.metadata.values.get(f"general.sampling.{key}"):
            try:
                value = parse_value(TYPES[key], stored.decode())
            except ValueError as error:
                raise file.metadata.error(f"general.sampling.{key}: {error}") from None
            chosen[name] = round(value, 6)  # an F32 0.95 reads back as 0.949999988
    return Sampling(**chosen)


def read_typed_file(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GgtoolError(f"{path}: it must be saved as UTF-8") from None


def _template_source(file: Gguf, settings: Settings) -> str | None:
    if not (path := settings.chat_template_file):
        return file.metadata.optional("tokenizer.chat_template", str)
    source = read_typed_file(path)
    try:
        compile_template(source)
    except TemplateError as error:
        line = f" line {error.lineno}:" if isinstance(error, TemplateSyntaxError) else ""
        raise GgtoolError(f"{path}:{line} not a chat template: {error.message}") from None
    return source


def load_model(file: Gguf, settings: Settings) -> LoadedModel:
    sampling, source = _default_sampling(file, settings), _template_source(file, settings)
    engine = load_engine(file, settings.engine(), draft_file=open_draft_file(settings))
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
    template, masks = ChatTemplate(source, engine.tokenizer), TokenMasks(engine.tokenizer, engine.arch.n_vocab)
    return LoadedModel(file, settings.alias or file.path.name, engine, template, sampling, settings, masks)
