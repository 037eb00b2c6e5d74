"""`resolve`: settings go in, and one value comes out that holds all that loading and serving need."""

from dataclasses import dataclass, replace

from ggtool.backends.select import Target, on_sound_device, open_target
from ggtool.engine.build.assembly import Layout, lay_out
from ggtool.engine.build.plan import Plan
from ggtool.formats.images import ImageReader
from ggtool.recipe.schema import Settings
from ggtool.resolve.devices import plan_on, warn_if_card_is_held
from ggtool.resolve.files import ModelFiles
from ggtool.resolve.model_cards import card_for, default_sampling
from ggtool.resolve.preparation import prepare_files
from ggtool.resolve.text_model import TextModel, template_source, with_files_read
from ggtool.weights.architecture import check_model


@dataclass(frozen=True)
class Resolved:
    files: ModelFiles  # the model with its head, the drafter and the encoder
    text: TextModel  # the defaults and sizes, which can be sent to another process
    target: Target  # with its device open
    plan: Plan


def _image_reader(layout: Layout) -> ImageReader | None:
    encoder = layout.encoder
    return ImageReader(encoder.shape.cell_size, encoder.min_rows, encoder.max_rows) if encoder else None


def text_model(files: ModelFiles) -> TextModel:
    """Work out what requests need to know of the model. It reads only headers, and opens no device.

    So its limits for an image are those of the CPU.
    """
    file, settings = files.model, with_files_read(files.settings)
    card, layout = card_for(file, settings), lay_out(file, files.engine_settings, False, files.drafter)
    return TextModel(
        alias=settings.alias or file.path.name,
        metadata=file.metadata,
        template_source=template_source(file, settings),
        sampling=default_sampling(file, settings, card),
        card=card,
        settings=settings,
        n_vocab=check_model(file).n_vocab,
        n_slots=layout.capacity.n_slots,
        n_positions=layout.capacity.n_positions,
        image_reader=_image_reader(layout),
    )


def resolve_files(files: ModelFiles) -> Resolved:
    """Open the device, and plan files that are already prepared."""
    text, first = text_model(files), open_target(files.settings.backend, files.settings.device)

    def resolve_on(target: Target) -> Resolved:
        plan = plan_on(target, files)
        return Resolved(files, replace(text, image_reader=_image_reader(plan.layout)), target, plan)

    return on_sound_device(first, resolve_on)


def resolve(settings: Settings) -> Resolved:
    """Prepare the files that the settings name, open the device and plan its memory. No weights are loaded."""
    warn_if_card_is_held(settings)
    return resolve_files(prepare_files(settings))
