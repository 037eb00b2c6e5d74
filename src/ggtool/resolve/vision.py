"""Which image encoder the settings mean, and what the engine and the prompts need to know of it."""

from dataclasses import replace

from ggtool.engine.settings import EngineSettings, ImageSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.images import ImageReader
from ggtool.hub import sources
from ggtool.hub.published import PUBLISHED
from ggtool.recipe.image_keys import DEFAULT_MIN_ROWS
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_forms import Given, model_header
from ggtool.resolve.recognition import recognise, recognise_remote
from ggtool.weights.vision import check_encoder


def _published_encoder(settings: Settings) -> str:
    source = sources.spelt_out(str(settings.model))
    if name := recognise_remote(source):
        return sources.beside(source, PUBLISHED[name].encoder_file)
    if model := PUBLISHED.get(recognise(source, model_header(settings)) or settings.fallback_card):
        return sources.beside(model.source, model.encoder_file)
    raise GgtoolError(f"--vision: no image encoder is known for {settings.model}; name one with --mmproj")


def encoder_form(settings: Settings) -> Given | None:
    source = settings.mmproj or (settings.vision and _published_encoder(settings))
    return Given(source) if source else None


def open_encoder(settings: Settings, header_only: bool = False) -> Gguf | None:
    if (form := encoder_form(settings)) is None:
        return None
    return form.plan(header_only=True)[0] if header_only else read_gguf(form.prepare())


def _row_limits(settings: Settings) -> tuple[int, int]:
    """A limit that is given moves the other's default out of its way."""
    least, most = settings.image_min_tokens, settings.image_max_tokens
    if least and most and least > most:
        raise GgtoolError(f"--image-min-tokens {least} is above --image-max-tokens {most}")
    most = most or max(least or 0, ImageSettings.max_rows)
    return least or min(most, DEFAULT_MIN_ROWS), most


def engine_settings(settings: Settings, encoder: Gguf | None) -> EngineSettings:
    images = ImageSettings(encoder, _row_limits(settings)[1], settings.mmproj_offload) if encoder else None
    return replace(settings.engine(), images=images)


def image_reader(settings: Settings, encoder: Gguf | None) -> ImageReader | None:
    return ImageReader(check_encoder(encoder).cell_size, *_row_limits(settings)) if encoder else None
