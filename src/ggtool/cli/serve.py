"""`ggtool serve`."""

from contextlib import suppress

from ggtool.cli.options import takes_settings
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime", "Drafting", "Sampling", "Chat", "Server")
def serve(settings: Settings) -> None:
    """Serve a model over HTTP, with OpenAI's, Anthropic's and llama-server's APIs and a chat page.

    It also takes llama-server's flags and LLAMA_ARG_* variables.
    """
    from ggtool.server import serve as library

    with suppress(KeyboardInterrupt):  # the ordinary way to stop a server
        library.serve(settings)
