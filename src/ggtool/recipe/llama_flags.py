"""What a llama-server launch script may hold beyond the settings: its variables, and the flags of llama_flags.toml."""

import logging
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from typing import Any

from ggtool import __version__, system
from ggtool.engine.settings import MAX_DRAFT
from ggtool.errors import GgtoolError
from ggtool.progress import log_once
from ggtool.recipe.schema import Settings

log = logging.getLogger(__name__)

_OFF = ("0", "false", "off", "disabled")
# The variables that llama-server does not name after a long flag.
_IRREGULAR = {
    "--parallel": "LLAMA_ARG_N_PARALLEL",
    "--batch-size": "LLAMA_ARG_BATCH",
    "--ubatch-size": "LLAMA_ARG_UBATCH",
    "--cache-type-k-draft": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K",
    "--cache-type-v-draft": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V",
    "--model-draft": "LLAMA_ARG_SPEC_DRAFT_MODEL",
    "--reasoning-budget": "LLAMA_ARG_THINK_BUDGET",
    "--reasoning-budget-message": "LLAMA_ARG_THINK_BUDGET_MESSAGE",
    "--reasoning-format": "LLAMA_ARG_THINK",
    "--metrics": "LLAMA_ARG_ENDPOINT_METRICS",
    "--slots": "LLAMA_ARG_ENDPOINT_SLOTS",
    "--hf-repo-draft": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "--rope-scaling": "LLAMA_ARG_ROPE_SCALING_TYPE",
    "--api-key": "LLAMA_API_KEY",
}


def find_variable(flags: Iterable[str]) -> tuple[str, str] | None:
    """Return the name and value of the first variable that is set for one of these spellings of a flag."""
    for flag in (flag for flag in flags if flag.startswith("--")):
        for name in (_IRREGULAR.get(flag), "LLAMA_ARG_" + flag[2:].upper().replace("-", "_")):
            if name and os.environ.get(name):
                return name, os.environ[name]
    return None


@dataclass(frozen=True)
class ForeignFlag:
    kind: str  # a section of the table
    reason: str
    spellings: tuple[str, ...]
    values: tuple[str, ...]  # a word for each that it takes
    neutral: str  # a pattern

    @staticmethod
    def parse(kind: str, reason: str, entry: str) -> "ForeignFlag":
        usage, _, neutral = entry.partition(" = ")
        spellings = tuple(word for word in usage.split() if word.startswith("-"))
        return ForeignFlag(kind, reason, spellings, tuple(usage.split()[len(spellings) :]), neutral)

    def is_met_by(self, value: str) -> bool:
        with suppress(ValueError):
            value = f"{float(value):g}"
        return bool(self.neutral and re.fullmatch(self.neutral, value.lower()))


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(resources.files("ggtool.recipe").joinpath("llama_flags.toml").read_text("utf-8"))


def foreign_flags() -> list[ForeignFlag]:
    table = _table()
    sections = {kind: {"": table[kind]} for kind in ("translated", "always")}
    sections |= {kind: table[kind] for kind in ("idle", "refused")}
    return [
        ForeignFlag.parse(kind, reason, entry)
        for kind, section in sections.items()
        for reason, entries in section.items()
        for entry in entries
    ]


def _take_foreign(
    arguments: list[str], own: Mapping[str, bool]
) -> tuple[list[str], dict[ForeignFlag, tuple[str, str]]]:
    """Return the other arguments, and for each foreign flag the name that it was given by and its value."""
    flags = {spelling: flag for flag in foreign_flags() for spelling in flag.spellings}
    found = {flag: find_variable(flag.spellings) for flag in flags.values()}
    given = {flag: each for flag, each in found.items() if each and (flag.values or each[1].lower() not in _OFF)}
    rest, kept = list(arguments), []
    while rest:
        name, equals, value = rest.pop(0).partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        if (flag := flags.get(name)) is None:
            kept.append(name + equals + value)
            kept += [rest.pop(0)] if own.get(name) and rest and not equals else []
            continue
        if flag.values[:1] == ("[MODE]",) and not equals:
            value = rest.pop(0) if rest and not re.match(r"-\D", rest[0]) else "on"
        elif not equals:
            if len(rest) < len(flag.values):
                raise GgtoolError(f"{name} needs a value")
            value = " ".join(rest.pop(0) for _ in flag.values)
        given[flag] = (flag.spellings[0] if flag.kind == "idle" else name, value)
    return kept, given


def _translated(values: Mapping[str, str]) -> list[str]:
    """Return our own flags for llama-server's, and apply those that have no flag here."""
    from ggtool.hub.sources import of_hf_flag

    arguments = ["--help"] * ("--usage" in values)
    if "--hf-repo" in values:
        arguments += ["--model", of_hf_flag(values["--hf-repo"], values.get("--hf-file"))]
    if "--hf-repo-draft" in values:
        arguments += ["--model-draft", of_hf_flag(values["--hf-repo-draft"])]
    if "--mmproj-url" in values:
        arguments += ["--mmproj", values["--mmproj-url"]]
    if "--kv-unified-per-slot" in values:
        arguments += ["--kv-unified", "--ctx-size", values["--kv-unified-per-slot"]]
    if "--no-mmproj" in values:
        arguments += ["--no-vision"]
    if "--hf-token" in values:
        os.environ["HF_TOKEN"] = values["--hf-token"]
    if "--offline" in values:
        os.environ["HF_HUB_OFFLINE"] = "1"
    root = logging.getLogger("ggtool")
    if "--log-file" in values:
        root.addHandler(handler := logging.FileHandler(system.expand_home(values["--log-file"]), "w", "utf-8"))
        handler.setFormatter(root.handlers[0].formatter)
    if "--log-disable" in values:
        root.setLevel(logging.ERROR)
    if "--version" in values:
        print(f"ggtool {__version__}")
        raise SystemExit
    return arguments


def in_our_terms(arguments: list[str], own: Mapping[str, bool]) -> list[str]:
    """Rewrite a command line to use only our `own` flags, each of which takes a value or not. Log the idle ones."""
    kept, given = _take_foreign(arguments, own)
    kept += _translated({flag.spellings[0]: value for flag, (_, value) in given.items() if flag.kind == "translated"})
    by_reason: dict[str, list[str]] = {}
    for flag, (name, value) in given.items():
        if flag.kind == "refused" and not flag.is_met_by(value):
            raise GgtoolError(f"{name} is not supported: {flag.reason}")
        if flag.kind == "idle" and not flag.is_met_by(value):
            by_reason.setdefault(flag.reason, []).append(name)
    for reason, names in by_reason.items():
        log.info("%s: no effect here; %s", ", ".join(names), reason)
    return kept


def unescaped(text: str) -> str:
    """Decode backslash escapes, as llama-server does in a stop string or a breaker on its command line."""
    plain = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(r"""\\([nrt\\'"])""", lambda found: plain.get(found[1], found[1]), text)


def nearest_value(key: str, source: str, text: str) -> str:
    """Return our nearest value to one of llama-server's, where that changes no more than speed and rounding."""
    ours = text
    if key.startswith("cache_type") or key == "spec_type":
        ours = ",".join(dict.fromkeys(_table()["stand_ins"].get(name.lower(), name) for name in text.split(",")))
        ours = ours if set(ours.split(",")) != set(text.split(",")) else text
    elif key in ("spec_draft_n_max", "spec_ngram_mod_n_max") and re.fullmatch(r"[0-9]{1,9}", text):
        ours = text if int(text) <= MAX_DRAFT else str(MAX_DRAFT)
    if ours != text:
        log.info("%s %s: using %s, the nearest that there is here", source, text, ours)
    return ours


def _on_named_device(settings: Settings) -> Settings:
    """Set the back end from `--device`, which in a script of llama-server's may list several, or name Vulkan0."""
    name, *others = (each.strip() for each in str(settings.device).split(","))
    found = re.fullmatch(r"(cuda|opencl)[0-9]{1,4}|cpu|none", name.lower())
    backend: Any = found and (found[1] or "cpu")
    if backend and settings.backend in ("auto", backend):
        if others:
            log_once(log.info, "--device: only %s is used, since the whole model runs on one device", name)
        return replace(settings, backend=backend, device=name)
    reason = f"the back end is {settings.backend}" if backend else "`ggtool doctor` lists the names of devices"
    log_once(log.info, "--device %s: no effect here; %s", name, reason)
    return replace(settings, device=None)


def with_implications(settings: Settings) -> Settings:
    """Apply the settings whose whole meaning is a value for another."""
    if settings.n_gpu_layers == 0:
        settings = replace(settings, backend="cpu")
    if settings.device:
        settings = _on_named_device(settings)
    if settings.fit == "off" and settings.ctx_size is None:
        settings = replace(settings, ctx_size=0)
    learned = [name for name in settings.spec_type.split(",") if name.startswith("draft-")]
    if settings.model_draft and learned and all(name.startswith("draft-mtp") for name in learned):
        settings = replace(settings, head=settings.model_draft, model_draft=None)
    return settings
