"""`ggtool serve`."""

import logging
from dataclasses import replace

import typer

from ggtool.cli.options import given_keys, takes_settings
from ggtool.recipe.schema import Settings

log = logging.getLogger(__name__)


@takes_settings("Model", "Runtime", "Drafting", "Images", "Sampling", "Output", "Chat", "Server")
def serve(settings: Settings, context: typer.Context) -> None:
    """Serve a model over HTTP, with a chat page and the APIs of OpenAI, Anthropic, Ollama and llama-server.

    It also takes llama-server's flags and LLAMA_ARG_* variables.

    Examples:
        ggtool serve --recipe auto
        ggtool serve --recipe auto --vision --sleep-idle-seconds 300 --cache-disk 20GiB
        ggtool serve model.gguf -c 32768 --host 0.0.0.0 --api-key-file keys.txt
        ggtool serve --models-dir ~/models --models-max 1
    """
    from ggtool.recipe.files import AUTO
    from ggtool.server.serve import serve as run_server

    given = given_keys(context)
    if "models_dir" in given and "model" not in given:  # flags win over the recipe's model
        settings = replace(settings, model=None)
    if settings.models_dir and settings.model:  # as in llama-server
        log.info("--models-dir: no effect here; a model is named, so it is the only one served")
        settings = replace(settings, models_dir=None)
    run_server(settings, given, is_auto=context.params["recipe"] == AUTO)
