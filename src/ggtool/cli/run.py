"""`ggtool run`."""

import logging
from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.formats.typed_text import argument_text, read_typed_file
from ggtool.recipe.schema import Settings

log = logging.getLogger(__name__)


@takes_settings("Model", "Runtime", "Drafting", "Sampling")
def run(
    settings: Settings,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text to continue, or - for standard input.")],
    as_json: Json = False,
) -> None:
    """Continue some text, with no chat template.

    Examples:
        ggtool run --recipe demo -p "Once upon a time" -n 64
    """
    from ggtool.chat.conversation import CUTS
    from ggtool.engine.request import Request, Token
    from ggtool.resolve.loaded_model import load_model
    from ggtool.resolve.resolved import resolve

    prompt = read_typed_file(None, newline="") if prompt == "-" else argument_text("--prompt", prompt)
    model = load_model(resolve(settings))
    tokens = []
    for event in model.engine.generate(
        Request(model.engine.tokenizer.encode(prompt, add_bos=True), model.sampling, model.max_tokens)
    ):
        if isinstance(event, Token):
            tokens.append(event)
            if not as_json:
                print(event.text, end="", flush=True)
        elif as_json:
            content = {"content": "".join(token.text for token in tokens), "tokens": [token.id for token in tokens]}
            print_json(content | {"stop_type": event.reason, "seed": event.seed, "timings": event.timings.report()})
        else:
            print(flush=True)
            if event.reason in CUTS:
                log.info("%s", CUTS[event.reason])
            log.info("%s", event.timings)
