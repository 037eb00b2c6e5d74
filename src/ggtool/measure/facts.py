"""The versions, machine and settings that a measurement was made with. They name no key, prompt, user or folder."""

import platform
from collections import Counter
from contextlib import suppress
from importlib import metadata

import psutil

from ggtool import __version__, _native, system
from ggtool.backends.base import Backend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.engine.build.plan import Plan
from ggtool.formats.gguf_read import Gguf

Facts = dict[str, str | int]
_LIBRARIES = ("numpy", "tokenizers", "pyopencl", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


def machine_facts() -> Facts:
    libraries = []
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries.append(f"{name} {metadata.version(name)}")
    return {
        "ggtool": __version__,
        "python": platform.python_version(),
        "libraries": ", ".join(libraries),
        "system": platform.platform(),
        "processor": f"{system.processor_name()}, {_native.instruction_sets()[0]}",
        "cores": psutil.cpu_count(logical=False) or system.physical_cores(),
        "memory_bytes": system.memory_bytes(),
    }


def run_facts(file: Gguf, plan: Plan, backend: Backend) -> Facts:
    """Return the machine's facts, and the settings as the plan resolved them."""
    layout, capacity, bytes_by_type = plan.layout, plan.layout.capacity, Counter[str]()
    for tensor in file.tensors.values():
        bytes_by_type[tensor.type.name] += tensor.n_bytes
    facts = machine_facts() | {"backend": backend.description}
    if isinstance(backend, GpuBackend):
        facts |= {"driver": backend.device.info.driver, "vram_budget_bytes": plan.budget.device_bytes}
        if chosen := backend.variants.chosen:
            facts["variants"] = ", ".join(f"{name}: {option}" for name, option in chosen.items())
    facts |= {
        "model": file.path.name,
        "architecture": file.metadata.get("general.architecture", str),
        "model_bytes": bytes_by_type.total(),
        "weight_types": ", ".join(name for name, _ in bytes_by_type.most_common()),
        "n_ctx": plan.n_ctx,
        "slots": capacity.n_slots,
        "kv_vram_cells": plan.kv_vram_cells,
        "cache_type_k": capacity.key_type.name.lower(),
        "cache_type_v": capacity.value_type.name.lower(),
        "ubatch_size": layout.prefill_rows,
        "drafters": ", ".join(f"{name} up to {length}" for name, length in layout.drafts.items()) or "none",
    }
    others = {"model_draft": layout.draft_file, "mmproj": layout.encoder}
    return facts | {key: other.file.path.name for key, other in others.items() if other}
