"""What a llama-server launch script may hold beyond the settings: its variables, and flags with nothing to do."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ggtool.recipe.schema import Settings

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
    "--api-key": "LLAMA_API_KEY",
}


def find_variable(flags: Iterable[str]) -> tuple[str, str] | None:
    """The name and value of the first variable that is set for one of these spellings of a flag."""
    for flag in (flag for flag in flags if flag.startswith("--")):
        for name in (_IRREGULAR.get(flag), "LLAMA_ARG_" + flag[2:].upper().replace("-", "_")):
            if name and os.environ.get(name):
                return name, os.environ[name]
    return None


@dataclass(frozen=True)
class IdleFlag:
    spellings: tuple[str, ...]
    reason: str
    takes_value: bool
    met_by: tuple[str, ...]  # values that ask for what is done anyway, and so get no notice


def _valued(spellings: str, reason: str, met_by: str = "") -> IdleFlag:
    return IdleFlag(tuple(spellings.split()), reason, True, tuple(met_by.split()))


def _bare(spellings: str, reason: str) -> IdleFlag:
    return IdleFlag(tuple(spellings.split()), reason, False, ())


_ON = "on auto true 1 enabled"
_NO_IMAGES = "images are not read"
_THREADS = "--threads is the only thread setting"
_LOADING = "weights are mapped from the kernel-order cache if there is one; see --repack-cache"
_ONE_DEVICE = "the whole model runs on one device, which --backend picks"
_DRAFTS = "no draft is cut by this rule"
_LOG = "the log has one form, on standard error"
_ALWAYS = ""  # what the flag asks for is always done
IDLE_FLAGS = (
    _valued("--flash-attn -fa", "attention is always fused", _ON),
    _bare("--jinja", _ALWAYS),
    _bare("--no-jinja", "the Jinja template is always used"),
    _valued("--reasoning-format", "a thought is always returned apart from the answer", "auto deepseek"),
    _valued("--n-gpu-layers-draft --gpu-layers-draft --spec-draft-ngl -ngld", _ONE_DEVICE, "all auto -1 99 999"),
    _valued("--device -dev", _ONE_DEVICE),
    _valued("--split-mode -sm", _ONE_DEVICE, "none"),
    _valued("--main-gpu -mg", _ONE_DEVICE, "0"),
    _valued("--fit-target -fitt", "--vram-reserve sets the margin"),
    _valued("--fit-ctx -fitc", "the window is never shrunk to fit"),
    _bare("--backend-sampling -bs", "tokens are always chosen on the device"),
    _valued("--prio", "use nice to set a priority"),
    _valued("--poll", _THREADS),
    _valued("--threads-batch -tb", _THREADS),
    _valued("--threads-http", _THREADS),
    _valued("--mmproj -mm", _NO_IMAGES),
    _valued("--image-max-tokens", _NO_IMAGES),
    _valued("--image-min-tokens", _NO_IMAGES),
    _bare("--no-mmproj-offload", _NO_IMAGES),
    _bare("--no-mmproj", _ALWAYS),
    _valued("--webui-config-file --ui-config-file", "the chat page has no settings file"),
    _valued("--spec-draft-n-max-tail", "the longest draft is the same in both KV tiers"),
    _valued("--spec-draft-n-min", _DRAFTS, "0"),
    _valued("--kv-mean-center", "a quantized cache is rotated instead"),
    _valued("--cache-reuse", "only a prefix of a prompt is reused", "0"),
    _valued("--timeout -to", "requests have no time limit"),
    _bare("--mmap", _LOADING),
    _bare("--no-mmap", _LOADING),
    _bare("--mlock", _LOADING),
    _bare("--cont-batching -cb", _ALWAYS),
    _bare("--no-context-shift", _ALWAYS),
    _bare("--no-warmup", _ALWAYS),
    _bare("--verbose -v", _LOG),
    _bare("--log-timestamps", _LOG),
    _valued("--log-verbosity --verbosity -lv", _LOG),
)


def idle_notices(given: dict[IdleFlag, str | bool | None]) -> list[str]:
    """One line for each reason. `given` has each flag's value on the command line, if it was there."""
    by_reason: dict[str, list[str]] = {}
    for flag, value in given.items():
        name, text = (flag.spellings[0], str(value)) if value else find_variable(flag.spellings) or ("", "")
        if name and flag.reason != _ALWAYS and text.lower() not in flag.met_by:
            by_reason.setdefault(flag.reason, []).append(name)
    return [f"{', '.join(names)}: no effect here; {reason}" for reason, names in by_reason.items()]


def with_implications(settings: Settings) -> Settings:
    """Apply the settings whose whole meaning is a value for another."""
    if settings.n_gpu_layers == 0:
        settings = replace(settings, backend="cpu")
    if settings.fit == "off" and settings.ctx_size is None:
        settings = replace(settings, ctx_size=0)
    if settings.batch_size is not None and settings.batch_size < (settings.ubatch_size or 512):
        settings = replace(settings, ubatch_size=settings.batch_size)
    return settings
