"""The files that the settings name: the model with its head, the drafter and the image encoder."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

from ggtool.backends.panels import PanelLayout
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.hub import sources
from ggtool.hub.published import PUBLISHED
from ggtool.recipe.schema import Settings
from ggtool.resolve.forms import Form, Given, HeadError, Step, draft_form, model_form
from ggtool.resolve.recognition import advising_model, recognise_remote

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """A model, drafter or encoder file. While steps remain, `file` is the header that it will have, with no weights."""

    form: Form
    file: Gguf
    steps: list[Step]
    repack_as: PanelLayout | None = None


@dataclass(frozen=True)
class ModelFiles:
    """Settings, with the files that they name."""

    settings: Settings
    parts: dict[str, Part]  # by the key that names each: model, model_draft and mmproj

    @property
    def model(self) -> Gguf:
        return self.parts["model"].file

    @property
    def drafter(self) -> Gguf | None:
        return self.parts["model_draft"].file if "model_draft" in self.parts else None

    @property
    def encoder(self) -> Gguf | None:
        return self.parts["mmproj"].file if "mmproj" in self.parts else None

    @property
    def steps(self) -> list[Step]:
        return [step for part in self.parts.values() for step in part.steps]

    @property
    def engine_settings(self) -> EngineSettings:
        return self.settings.engine(self.encoder)

    def with_settings(self, **changes: Any) -> Self:
        """Return the same files, to be run in another way."""
        return replace(self, settings=replace(self.settings, **changes))


def _find_model(settings: Settings, header_only: bool, needs_head: bool) -> Part:
    try:
        form = model_form(settings)
        return Part(form, *form.plan(header_only))
    except HeadError as error:
        # A recipe's remote head must not keep a local model from running, offline or not.
        is_remote = [str(source).startswith(sources.PREFIX) for source in (settings.model, settings.head)]
        if needs_head or settings.spec_type != "auto" or is_remote != [False, True]:
            raise
        log.warning("no head is grafted: %s", error)
        return _find_model(replace(settings, head=None), header_only, needs_head)


def encoder_source(settings: Settings, model: Gguf) -> str | None:
    """Return the encoder that is named, or under `--vision` the one that is published beside the model."""
    if settings.mmproj or not settings.vision:
        return settings.mmproj
    source = sources.spelt_out(str(settings.model))
    if name := recognise_remote(source):
        return sources.beside(source, PUBLISHED[name].encoder_file)
    if published := PUBLISHED.get(advising_model(source, model, settings.fallback_card) or ""):
        return sources.beside(published.source, published.encoder_file)
    raise GgtoolError(f"--vision: no image encoder is known for {settings.model}; name one with --mmproj")


def find_files(settings: Settings, header_only: bool = False, needs_head: bool = False) -> ModelFiles:
    """Read or predict the header of each file. This fetches only headers, writes no model and opens no device.

    With `header_only` a file may end after its header. With `needs_head` a head that cannot be had is always an error.
    """
    parts = {"model": _find_model(settings, header_only, needs_head)}
    encoder = encoder_source(settings, parts["model"].file)
    others = {"model_draft": draft_form(settings), "mmproj": Given(encoder) if encoder else None}
    parts |= {key: Part(form, *form.plan(header_only)) for key, form in others.items() if form}
    return ModelFiles(settings, parts)
