"""Routes that describe the server: `/health`, `/v1/models` and `/props`."""

import math
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ggtool.resolve.loaded_model import LoadedModel
from ggtool.server.llama.completion import generation_settings
from ggtool.server.state import loaded_model, state_of
from ggtool.server.wire import BUILD, Json, JsonResponse
from ggtool.text.image_marks import MEDIA_MARKER


async def health(http: Request) -> Response:
    loaded_model(http)
    return JsonResponse({"status": "ok"})


def named_entry(name: str, started: int) -> Json:
    """With the fields of OpenAI's, Anthropic's and llama-server's listings that need no more than a name."""
    return {
        "id": name,
        "aliases": [name],
        "object": "model",
        "created": started,
        "owned_by": "ggtool",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
    }


def model_entry(model: LoadedModel, started: int) -> Json:
    engine, tensors = model.engine, model.file.tensors.values()
    meta = {
        "n_ctx": engine.capacity.n_positions,
        "n_ctx_train": engine.arch.n_ctx_train,
        "n_vocab": engine.arch.n_vocab,
        "n_embd": engine.arch.width,
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "size": sum(tensor.n_bytes for tensor in tensors),
    }
    return named_entry(model.alias, started) | {
        "aliases": (model.settings.alias or model.alias).split(","),
        "max_input_tokens": engine.capacity.n_positions,
        "meta": meta,
        "architecture": {"input_modalities": ["text", "image"] if model.image_reader else ["text"]},
    }


def listing(entries: list[Json]) -> Json:
    def capabilities(entry: Json) -> list[str]:
        return ["completion"] + ["multimodal"] * ("image" in entry.get("architecture", {}).get("input_modalities", ()))

    summaries = [{"name": entry["id"], "model": entry["id"], "capabilities": capabilities(entry)} for entry in entries]
    return {"object": "list", "data": entries, "has_more": False, "models": summaries}


async def model(http: Request) -> Response:
    return JsonResponse(model_entry(loaded_model(http), state_of(http).started))


async def models(http: Request) -> Response:
    return JsonResponse(listing([model_entry(loaded_model(http), state_of(http).started)]))


def model_props(model: LoadedModel) -> Json:
    engine, tokenizer = model.engine, model.engine.tokenizer
    params = generation_settings(model.sampling, model.max_tokens, tokenizer.end_ids)
    params["speculative.n_max"] = engine.max_draft
    # What a template lacks of these is made up for.
    abilities = ("tools", "tool_calls", "parallel_tool_calls", "system_role")
    return {
        "default_generation_settings": {"n_ctx": engine.capacity.n_positions, "params": params},
        "total_slots": engine.capacity.n_slots,
        "model_alias": model.alias,
        "model_path": str(model.file.path),
        "chat_template": model.template.source or "",
        "chat_template_caps": {f"supports_{name}": bool(model.template.source) for name in abilities},
        "modalities": {"vision": model.image_reader is not None, "audio": False},
        "media_marker": MEDIA_MARKER,
        "bos_token": tokenizer.text_of(tokenizer.bos),
        "eos_token": tokenizer.text_of(tokenizer.eos),
        "build_info": BUILD,
        "backend": engine.backend.name,
        "kv_vram_cells": engine.plan.kv_vram_cells,
        "is_sleeping": False,
    }


async def props(http: Request) -> Response:
    return JsonResponse(model_props(loaded_model(http)))
