"""Ollama's descriptions of a model, for `/api/tags`, `/api/show` and `/api/ps`."""

import hashlib
import json
from datetime import UTC, datetime, timedelta

from ggtool.server.apis.wire import BUILD, Json
from ggtool.server.pool.description import Description
from ggtool.server.pool.protocol import Facts
from ggtool.text.reasoning import CLOSE

# Apps refuse a server that is too old, so this is the release of Ollama whose API is followed.
VERSION = {"version": "0.32.0", "build_info": BUILD}
_FOR_EVER = timedelta(days=200 * 365)
_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty")
_INFILL_HINT = "{# Takes a .Suffix #}"  # Continue knows a model that fills in the middle only by this word


def _tagged(name: str) -> str:
    """Return a name as Ollama lists it. Some apps add `:latest` to a name before they look it up."""
    return name if ":" in name else f"{name}:latest"


def _count(n_params: int) -> str:
    unit, letter = (1e9, "B") if n_params >= 1e9 else (1e6, "M")
    return f"{n_params / unit:.1f}{letter}"


def _details(model: Description) -> Json:
    family = model.family
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": _count(model.n_params) if model.n_params else "",
        "quantization_level": model.type_name,
        "context_length": model.n_positions,
        "embedding_length": model.keys.get(f"{family}.embedding_length", 0),
    }


def _capabilities(model: Description) -> list[str]:
    """List what a model can do. Any template serves for tools, since what it lacks is made up for."""
    abilities = {"completion": True, "tools": model.template, "thinking": CLOSE in model.template}
    abilities |= {"vision": model.reads_images, "insert": model.can_infill}
    return [name for name, is_able in abilities.items() if is_able]


def _identity(name: str, model: Description) -> Json:
    """Name a model. Its digest changes with its file, but is no hash of the weights, which would take minutes."""
    digest = hashlib.sha256(f"{name} {model.n_bytes} {model.modified_at}".encode()).hexdigest()
    return {"name": _tagged(name), "model": _tagged(name), "digest": digest, "details": _details(model)}


def _general(model: Description) -> Json:
    return {"modified_at": datetime.fromtimestamp(model.modified_at, UTC), "capabilities": _capabilities(model)}


def listed(name: str, model: Description) -> Json:
    return _identity(name, model) | _general(model) | {"size": model.n_bytes}


def shown(name: str, model: Description) -> Json:
    """Describe a model in full. Apps take their title from `basename`, and size their prompts by `context_length`."""
    served = {"general.basename": name, f"{model.family}.context_length": model.n_positions}
    parameters = {"num_ctx": model.n_positions} | {key: getattr(model.sampling, key) for key in _PARAMETERS}
    return _general(model) | {
        "modelfile": "",
        "parameters": "\n".join(f"{key} {json.dumps(value)}" for key, value in parameters.items()),
        "template": _INFILL_HINT * model.can_infill + model.template,
        "details": _details(model),
        "model_info": model.keys | served | {"general.parameter_count": model.n_params},
    }


def running(name: str, facts: Facts, seconds_left: float) -> Json:
    return _identity(name, facts.description) | {
        "size": facts.vram_bytes + facts.ram_bytes,
        "size_vram": facts.vram_bytes,
        "context_length": facts.text.n_positions,
        "expires_at": datetime.now(UTC) + timedelta(seconds=min(seconds_left, _FOR_EVER.total_seconds())),
    }
