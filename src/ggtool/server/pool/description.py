"""What a model is and can do, in a small value that can be had without loading it."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ggtool.engine.settings import Sampling
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.vocabulary import infill_tokens
from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import TextModel
from ggtool.weights.weight_types import FILE_TYPES

_TYPE_NAMES = {number: name for name, number in FILE_TYPES.items()}


@dataclass(frozen=True)
class Description:
    """The defaults stand for a model whose header cannot be read."""

    keys: dict[str, Any] = field(default_factory=dict)  # of its header, without the lists and the template
    type_name: str = ""
    n_params: int = 0
    n_bytes: int = 0
    modified_at: float = 0
    n_positions: int = 0  # of a slot
    template: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    reads_images: bool = False
    can_infill: bool = False

    @property
    def family(self) -> str:
        return str(self.keys.get("general.architecture", ""))


def _main_type(file: Gguf) -> str:
    """Return the type that most of the tensors' bytes have."""
    sizes = Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.n_bytes
    return sizes.most_common(1)[0][0]


def describe_model(text: TextModel, file: Gguf, can_infill: bool) -> Description:
    keys = {key: value.decode() for key, value in file.metadata.values.items() if value.n_items is None}
    keys.pop("tokenizer.chat_template", None)
    return Description(
        keys=keys,
        type_name=_TYPE_NAMES.get(keys.get("general.file_type", -1)) or _main_type(file),
        n_params=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        n_bytes=sum(tensor.n_bytes for tensor in file.tensors.values()),
        modified_at=file.path.stat().st_mtime if file.path.exists() else 0,
        n_positions=text.n_positions,
        template=text.template_source or "",
        sampling=text.sampling,
        reads_images=text.image_reader is not None,
        can_infill=can_infill,
    )


def file_stamp(settings: Settings) -> tuple[int, int] | None:
    """Return the size and time of the model's source, or None if that has yet to be downloaded."""
    from ggtool.resolve.forms import Given  # which only a server with a folder needs

    status = path.stat() if (path := Given(str(settings.model)).ready) else None
    return status and (status.st_size, status.st_mtime_ns)


def describe_unloaded(_: object, settings: Settings) -> Description:
    """Describe a model from its own header, in a worker. Its head, drafter and encoder are not looked at."""
    from ggtool.resolve.files import find_files
    from ggtool.resolve.resolved import text_model

    alone = replace(settings, head=None, model_draft=None, spec_type="none", mmproj=None, vision=False)
    files = find_files(alone, header_only=True)
    texts = files.model.metadata.get_list("tokenizer.ggml.tokens", str)
    found = describe_model(text_model(files), files.model, infill_tokens(files.model.metadata, texts) is not None)
    return replace(found, reads_images=bool(settings.mmproj or settings.vision))
