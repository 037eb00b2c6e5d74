"""`ggtool tune`."""

from pathlib import Path
from typing import Annotated

import typer

from ggtool import system
from ggtool.cli.draft_bench import REPLY_TOKENS, PromptFiles, read_prompts
from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime", "Drafting", "Images", "Sampling")
def tune(
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The recipe to write.")],
    prompt_files: PromptFiles = None,
    decode_tokens: Annotated[
        int, typer.Option(min=2, max=4096, metavar="N", help="Tokens in each timed reply.")
    ] = REPLY_TOKENS,
    repeats: Annotated[
        int, typer.Option("--repeats", "-r", min=1, max=100, metavar="N", help="Runs to take the median of.")
    ] = 3,
    as_json: Json = False,
) -> None:
    """Find the fastest settings, and save them as a recipe.

    It tries thread counts, batch sizes and drafters. A default stays unless another value beats it by 3%. The recipe
    also holds the other settings that you gave.

    Examples:
        ggtool tune model.gguf -o mine.toml
        ggtool serve --recipe mine.toml
    """
    from ggtool.formats.output import whole_or_nothing
    from ggtool.measure import tune as library
    from ggtool.measure.draft_bench import flags_of
    from ggtool.resolve.preparation import prepare_files

    prompts, files = read_prompts(prompt_files), prepare_files(settings.text_only())  # the recipe keeps its encoder
    inputs = [*(part.file.path for part in files.parts.values()), *map(system.expand_home, prompt_files or ())]
    # Opened first, so that a bad path shows before the measuring.
    with whole_or_nothing(system.expand_home(output), 0, inputs, is_private=bool(settings.api_key)) as recipe:
        best = library.tune(files, prompts, decode_tokens, repeats)
        recipe.write(library.recipe_text(settings, best).encode())
    if as_json:
        return print_json({"recipe": str(output), "settings": best})
    print(flags_of(best))
