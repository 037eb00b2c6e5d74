"""Writes `/v1/models`, with the fields of OpenAI's, Anthropic's and llama-server's listings at once."""

from datetime import UTC, datetime

from ggtool.server.apis.wire import Json
from ggtool.server.pool.model import Preview
from ggtool.server.pool.protocol import Facts


def model_entry(name: str, facts: Facts | None, preview: Preview, started: int) -> Json:
    """Describe a model. Its sizes are known once it has loaded."""
    name = facts.text.alias if facts else name
    reads_images = bool(facts.text.image_reader) if facts else preview.reads_images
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
        "source": preview.source,
        "architecture": {"input_modalities": ["text"] + ["image"] * reads_images, "output_modalities": ["text"]},
    }
    if not facts:
        return entry
    text, described = facts.text, facts.description
    sizes = {"n_embd": facts.width, "n_params": described.n_params, "size": described.n_bytes}
    return entry | {
        "aliases": name.split(","),
        "max_input_tokens": text.n_positions,
        "meta": {"n_ctx": text.n_positions, "n_ctx_train": facts.n_ctx_train, "n_vocab": text.n_vocab} | sizes,
    }


def listing(entries: list[Json]) -> Json:
    def capabilities(entry: Json) -> list[str]:
        return ["completion"] + ["multimodal"] * ("image" in entry["architecture"]["input_modalities"])

    summaries = [{"name": entry["id"], "model": entry["id"], "capabilities": capabilities(entry)} for entry in entries]
    return {"object": "list", "data": entries, "has_more": False, "models": summaries}
