"""The replies of `GET /props` and `GET /slots`."""

from ggtool.engine.status import SlotStatus, Status
from ggtool.recipe.schema import Settings
from ggtool.server.apis.llama.completion import generation_settings
from ggtool.server.apis.wire import BUILD, Json
from ggtool.server.pool.protocol import Facts
from ggtool.text.image_marks import MEDIA_MARKER


def model_props(facts: Facts) -> Json:
    text = facts.text
    params = generation_settings(text.sampling, text.max_tokens, facts.end_ids) | {"speculative.n_max": facts.max_draft}
    # What a template lacks of these is made up for.
    abilities = ("tools", "tool_calls", "parallel_tool_calls", "system_role")
    return {
        "default_generation_settings": {"n_ctx": text.n_positions, "params": params},
        "total_slots": text.n_slots,
        "model_alias": text.alias,
        "model_path": facts.path,
        "chat_template": text.template_source or "",
        "chat_template_caps": {f"supports_{name}": bool(text.template_source) for name in abilities},
        "modalities": {"vision": text.image_reader is not None, "audio": False},
        "media_marker": MEDIA_MARKER,
        "bos_token": facts.bos_token,
        "eos_token": facts.eos_token,
        "build_info": BUILD,
        "backend": facts.backend,
        "kv_vram_cells": facts.kv_vram_cells,
    }


def router_props(settings: Settings) -> Json:
    own = {"max_instances": settings.models_max, "models_autoload": settings.models_autoload}
    no_model = {"model_path": "none", "default_generation_settings": {"params": {}, "n_ctx": 0}}
    return {"role": "router", "model_alias": "ggtool", "build_info": BUILD} | own | no_model


def _describe(facts: Facts, slot: SlotStatus) -> Json:
    asked = slot.request or facts.text
    return {
        "id": slot.id,
        "n_ctx": facts.text.n_positions,
        "speculative": facts.max_draft > 0,
        "is_processing": slot.is_processing,
        "id_task": slot.task_id,
        "params": generation_settings(asked.sampling, asked.max_tokens, facts.end_ids),
        "next_token": [{"has_next_token": slot.is_processing, "n_decoded": slot.n_decoded, "n_remain": slot.n_remain}],
        "n_positions": slot.n_positions,
        "n_fast_positions": slot.n_fast_positions,
    }


def describe_slots(facts: Facts, status: Status) -> list[Json]:
    """Describe each slot. Those of a model that is asleep are empty."""
    slots = status.slots or [SlotStatus(index, 0, 0) for index in range(facts.text.n_slots)]
    return [_describe(facts, slot) for slot in slots]
