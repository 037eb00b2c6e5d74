"""The forms that a model takes on its way to being served: as given, converted, and grafted.

A form that is made is kept in the cache, under a key that is known without asking the hub. So once it
exists, nothing that it was made from is needed.
"""

import logging
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggtool.engine.build.drafter_kinds import uses_head
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, read_gguf, shard_paths
from ggtool.formats.gguf_write import planned_gguf
from ggtool.formats.sniff import is_safetensors
from ggtool.formats.tensors import RUNNABLE_TYPES, StoredTensor
from ggtool.hub import sources
from ggtool.hub.published import BONSAI_2_HEAD, PUBLISHED
from ggtool.hub.remote_file import hub_cache
from ggtool.progress import format_bytes, log_once
from ggtool.recipe.schema import Settings
from ggtool.resolve.recognition import recognise_by_hash, recognise_remote
from ggtool.store.entries import Entry
from ggtool.weights.architecture import head_names, is_matrix
from ggtool.weights.weight_types import FILE_TYPES

if TYPE_CHECKING:  # a warm start imports none of the tools
    from ggtool.rewrite.graft.head_form import HeadForm
    from ggtool.rewrite.quantize.job import Options

log = logging.getLogger(__name__)


class HeadError(GgtoolError):
    """The head cannot be had, or does not fit the model."""


@dataclass(frozen=True)
class Step:
    """One download, conversion, graft or repack that is still to be done."""

    action: str
    n_bytes: int  # that it adds to the disk
    folder: Path
    is_download: bool = False


def _identity(source: str) -> str:
    """Return a source's part of a cache key: a remote one's name, or the sizes and times of a local one's files."""
    if source.startswith(sources.PREFIX):
        return source
    path = sources.locate(source)
    folder = path.parent if path.suffix == ".json" else path
    members = folder.iterdir() if folder.is_dir() else shard_paths(path)
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in members if file.is_file()]
    return repr((path.resolve(), sorted(files)))


class Given:
    """A local or remote file, used as it is."""

    def __init__(self, source: str) -> None:
        self.source = source = sources.spelt_out(source)
        self.is_remote = source.startswith(sources.PREFIX)
        path = Path(source.partition("@")[0]) if self.is_remote else sources.locate(source)
        self.name = re.sub(r"[^\w.-]", "_", (path.resolve() if path.is_dir() else path).name.removesuffix(".gguf"))
        self._whole: Gguf | None = None

    @property
    def ready(self) -> Path | None:
        return sources.downloaded(self.source) if self.is_remote else sources.locate(self.source)

    @cached_property
    def path(self) -> Path:
        return self.ready or sources.locate(self.source)

    def steps(self) -> list[Step]:
        n_bytes = sources.bytes_to_download(self.path)
        return [Step(f"download {self.source}", n_bytes, hub_cache(), is_download=True)] if n_bytes else []

    def read(self, header_only: bool) -> Gguf:
        """Return the file's header. That of a whole file is read only once."""
        if self._whole is None:
            try:
                self._whole = read_gguf(self.path)
            except GgtoolError:
                if not header_only:
                    raise
                return read_gguf(self.path, header_only)
        return self._whole

    def plan(self, header_only: bool) -> tuple[Gguf, list[Step]]:
        return self.read(header_only), self.steps()

    def prepare(self) -> Path:
        return self.ready or sources.download(self.path)


class _Cached(ABC):
    """A file that ggtool writes once, into the cache folder."""

    def __init__(self, name: str, identity: str, source: str) -> None:
        self.name, self._source = name, source
        self._entry = Entry.of("models", identity)
        self._output = self._entry.folder / f"{name}.gguf"

    @property
    def ready(self) -> Path | None:
        return self._output if self._output.exists() else None

    @abstractmethod
    def _predict(self, header_only: bool) -> tuple[Gguf, list[Step]]: ...

    @abstractmethod
    def _write(self) -> None: ...

    def plan(self, header_only: bool) -> tuple[Gguf, list[Step]]:
        return (read_gguf(self._output, header_only), []) if self.ready else self._predict(header_only)

    def prepare(self) -> Path:
        if not self.ready:
            with self._entry.writing(self._source):
                if not self.ready:  # another process may have made it meanwhile
                    self._write()
        return self._output


# `plan` returns the header that the file has or will have, and the steps that remain; it fetches only headers.
# `prepare` takes those steps, and returns the file's path.
Form = Given | _Cached


class Converted(_Cached):
    """A checkpoint or GGUF file in another type. With no type named, only matrices that no back end runs change."""

    def __init__(self, given: Given, type_name: str | None) -> None:
        super().__init__(f"{given.name}-{type_name or 'runnable'}", _identity(given.source), given.source)
        self._given, self._type_name = given, type_name

    @cached_property
    def _to_make_runnable(self) -> list[StoredTensor]:
        return [] if self._type_name else _unrunnable(self._given.read(header_only=True))

    def _options(self) -> "Options":
        from ggtool.rewrite.quantize.job import Options
        from ggtool.rewrite.type_choice import rules_to_make_runnable

        return Options(rules_to_make_runnable(self._to_make_runnable))

    def _predict(self, header_only: bool) -> tuple[Gguf, list[Step]]:
        from ggtool.rewrite.quantize.job import plan_output

        header = plan_output(self._given.source, self._type_name, self._output, self._options())
        action = f"convert to {self._type_name}"
        if before := self._to_make_runnable:
            n, after = len(before), [header.tensors[tensor.name] for tensor in before]
            old, new = (" and ".join(sorted({tensor.type.name for tensor in each})) for each in (before, after))
            growth = format_bytes(sum(each.n_bytes for each in after) - sum(each.n_bytes for each in before))
            action = f"convert {n} matrices from {old}, which no back end runs, to {new}: {growth} more memory"
        return header, [*self._given.steps(), Step(action, header.file_bytes, self._output)]

    def _write(self) -> None:
        from ggtool.rewrite.quantize.job import quantize

        self._given.prepare()
        log.info("converting %s to %s", self._given.source, self._output)
        quantize(self._given.source, self._type_name, self._output, options=self._options())


def _unrunnable(file: Gguf) -> list[StoredTensor]:
    return [tensor for tensor in file.tensors.values() if is_matrix(tensor) and tensor.type not in RUNNABLE_TYPES]


def _typed(given: Given, type_name: str | None, checkpoint_type: str) -> Form:
    converted = Converted(given, type_name or checkpoint_type)
    if (type_name or not given.source.partition("@")[0].endswith(".gguf")) and converted.ready:
        return converted
    if (runnable := Converted(given, None)).ready and type_name is None:
        return runnable
    if is_safetensors(given.path):
        return converted
    file = given.read(header_only=True)
    if type_name and file.metadata.optional("general.file_type", int) != FILE_TYPES[type_name]:
        return converted
    return runnable if _unrunnable(file) else given


class Grafted(_Cached):
    """A trunk with an MTP head added."""

    def __init__(self, given: Given, head_source: str, settings: Settings) -> None:
        choices = (settings.model_type, settings.convert_type, settings.head_type, settings.head_norms)
        name = given.name + (f"-{settings.model_type}" if settings.model_type else "") + "-mtp"
        identity = repr((_identity(given.source), _identity(head_source), *choices))
        super().__init__(name, identity, f"{given.source} with the head of {head_source}")
        self._given, self._head_source, self._settings = given, head_source, settings

    @cached_property
    def finer(self) -> Path | None:
        """A graft with the same head in Q8_0, which is the source of both parts if the trunk would be a download."""
        given, settings = self._given, self._settings
        if str(settings.head_type).startswith(("Q4", "Q5", "Q6")) and given.is_remote and not given.ready:
            return Grafted(given, self._head_source, replace(settings, head_type="Q8_0")).ready
        return None

    @cached_property
    def trunk(self) -> Form:
        if self.finer:
            return Given(str(self.finer))
        return _typed(self._given, self._settings.model_type, self._settings.convert_type)

    @cached_property
    def _head(self) -> "tuple[Path, HeadForm]":
        from ggtool.rewrite.graft.head_form import HeadForm

        norms = "auto" if self.finer else self._settings.head_norms  # those of a graft are shifted already
        return self.finer or sources.locate(self._head_source), HeadForm(norms, self._settings.head_type)

    def _predict(self, header_only: bool) -> tuple[Gguf, list[Step]]:
        from ggtool.rewrite.graft.bare_trunk import bare_trunk
        from ggtool.rewrite.graft.head_form import read_head
        from ggtool.rewrite.graft.job import head_keys

        trunk, steps = self.trunk.plan(header_only)
        trunk = bare_trunk(trunk).model if self.finer else trunk
        try:
            head_path, head_form = self._head
            head = read_head(head_path, trunk, head_form)
        except GgtoolError as error:
            raise HeadError(f"{error}. `--spec-type none` runs without a head") from None
        values = trunk.metadata.values | head_keys(trunk, head)
        header = planned_gguf(self._output, values, [*trunk.tensors.values(), *head.tensors])
        if n_bytes := sources.bytes_to_fetch(head.stored):
            steps.append(Step(f"download the head of {self._head_source}", n_bytes, self._output, is_download=True))
        return header, [*steps, Step("graft the head", header.file_bytes, self._output)]

    def _write(self) -> None:
        from ggtool.rewrite.graft.job import graft

        trunk_path, (head_path, head_form) = self.trunk.prepare(), self._head
        log.info("grafting the head of %s into %s", self.finer or self._head_source, self._output)
        graft(trunk_path, head_path, self._output, head_form, swap=bool(self.finer))


def _drafts_with_a_head(settings: Settings) -> bool:
    is_asked = uses_head(settings.spec_type.split(",")) or (settings.spec_type == "auto" and not settings.model_draft)
    return is_asked and (settings.spec_draft_n_max != 0 or settings.spec_type != "auto")


def _head_for(given: Given, head: str) -> str:
    """Return the head to graft. For Bonsai 2.5, its makers' own replaces the one that the recipes name."""
    if head != BONSAI_2_HEAD:
        return head
    name = recognise_remote(given.source) if given.is_remote else recognise_by_hash(given.path)
    return PUBLISHED[name].source if name == "bonsai-2.5" else head


def model_form(settings: Settings) -> Form:
    """Return the model in the type that the settings ask for, grafted with their head if it needs one."""
    if settings.model is None:
        raise GgtoolError("no model is named: pass -m FILE, or try --recipe demo")
    given = Given(settings.model)
    if settings.head is None:
        return _typed(given, settings.model_type, settings.convert_type)
    grafted = Grafted(given, _head_for(given, settings.head), settings)
    if grafted.ready or grafted.finer:
        return grafted
    if not _drafts_with_a_head(settings):
        return grafted.trunk
    if head_names(grafted.trunk.plan(header_only=True)[0]):
        log_once(log.info, "%s has a head of its own, so %s is not used", settings.model, settings.head)
        return grafted.trunk
    return grafted


def draft_form(settings: Settings) -> Form | None:
    if settings.model_draft is None or settings.spec_type == "none":
        return None
    return _typed(Given(settings.model_draft), settings.draft_type, settings.convert_type)
