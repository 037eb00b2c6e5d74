"""`ggtool unload`."""

import logging
from typing import Annotated

import typer

from ggtool.cli.client import Key, ServerUrl, link_to
from ggtool.cli.options import Json, print_json

log = logging.getLogger(__name__)


def unload(
    name: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="One of the server's models. Default: all of them.")
    ] = None,
    url: ServerUrl = None,
    key: Key = None,
    force: Annotated[bool, typer.Option("--force", help="Cut the replies in progress, and do not wait.")] = False,
    as_json: Json = False,
) -> None:
    """Make a running server free the card and its memory.

    It returns once the memory is free. The server stays up, and loads the model again for the next request.

    Examples:
        ggtool unload
        ggtool unload small --url http://workstation:8080 --force
    """
    from ggtool.chat.served_model import model_named
    from ggtool.chat.server_link import StatusError

    link = link_to(url, key)
    name = name and model_named(link, link.ask("/v1/models"), name)
    held = [
        each for each in link.ask("/ps")["models"] if each["status"] != "sleeping" and name in (None, each["model"])
    ]
    for model in held:
        if model["busy_slots"] and not force:
            log.info("%s is finishing its replies; --force cuts them", model["model"])
        try:
            link.ask("/models/unload" + "?force=1" * force, {"model": model["model"]})
        except StatusError as error:
            if error.status != 400:  # which says that it has gone meanwhile
                raise
        log.info("%s is unloaded", model["model"])
    if not held:
        log.info("%s", f"{name} is not loaded" if name else f"{link.url} has no model loaded")
    if as_json:
        print_json({"unloaded": [model["model"] for model in held]})
