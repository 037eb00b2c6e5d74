"""Routes that describe the server: `/health`, `/v1/models` and `/props`."""

import math

from starlette.requests import Request
from starlette.responses import JSONResponse

from ggtool import __version__
from ggtool.server.generation import loaded_model
from ggtool.server.llama_completion import generation_settings


async def health(http: Request) -> JSONResponse:
    loaded_model(http)
    return JSONResponse({"status": "ok"})


async def models(http: Request) -> JSONResponse:
    model = loaded_model(http)
    engine, tensors = model.engine, model.file.tensors.values()
    meta = {
        "n_ctx": engine.capacity.n_positions,
        "n_ctx_train": engine.arch.n_ctx_train,
        "n_vocab": engine.arch.n_vocab,
        "n_embd": engine.arch.width,
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "size": sum(tensor.n_bytes for tensor in tensors),
    }
    entry = {
        "id": model.alias,
        "object": "model",
        "created": http.app.state.started,
        "owned_by": "ggtool",
        "meta": meta,
    }
    summary = {"name": model.alias, "model": model.alias, "capabilities": ["completion"]}
    return JSONResponse({"object": "list", "data": [entry], "models": [summary]})


async def props(http: Request) -> JSONResponse:
    model = loaded_model(http)
    engine, tokenizer = model.engine, model.engine.tokenizer
    params = generation_settings(model.sampling, model.max_tokens)
    params["speculative.n_max"] = engine.max_draft
    return JSONResponse(
        {
            "default_generation_settings": {"n_ctx": engine.capacity.n_positions, "params": params},
            "total_slots": engine.capacity.n_slots,
            "model_alias": model.alias,
            "model_path": str(model.file.path),
            "chat_template": model.template.source or "",
            "chat_template_caps": {"supports_tools": False, "supports_tool_calls": False},
            "modalities": {"vision": False, "audio": False},
            "bos_token": tokenizer.text_of(tokenizer.bos),
            "eos_token": tokenizer.text_of(tokenizer.eos),
            "build_info": f"ggtool-{__version__}",
            "backend": engine.backend.name,
            "kv_vram_cells": engine.plan.kv_vram_cells,
        }
    )
