"""`/v1/models`, with the fields of OpenAI's, Anthropic's and llama-server's listings at once."""

from datetime import UTC, datetime

from ggtool.server.apis.wire import Json
from ggtool.server.pool.protocol import Facts


def model_entry(name: str, facts: Facts | None, started: int) -> Json:
    """Describe a model. Its sizes are known once it has loaded."""
    name = facts.text.alias if facts else name
    entry = {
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
    if not facts:
        return entry
    text, sizes = facts.text, {"n_embd": facts.width, "n_params": facts.n_params, "size": facts.n_bytes}
    return entry | {
        "aliases": name.split(","),
        "max_input_tokens": text.n_positions,
        "meta": {"n_ctx": text.n_positions, "n_ctx_train": facts.n_ctx_train, "n_vocab": text.n_vocab} | sizes,
        "architecture": {"input_modalities": ["text", "image"] if text.image_reader else ["text"]},
    }


def listing(entries: list[Json]) -> Json:
    def capabilities(entry: Json) -> list[str]:
        return ["completion"] + ["multimodal"] * ("image" in entry.get("architecture", {}).get("input_modalities", ()))

    summaries = [{"name": entry["id"], "model": entry["id"], "capabilities": capabilities(entry)} for entry in entries]
    return {"object": "list", "data": entries, "has_more": False, "models": summaries}
