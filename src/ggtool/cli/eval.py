"""`ggtool eval`."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.formats.typed_text import read_typed_file
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime")
def eval(
    settings: Settings,
    text: Annotated[
        str, typer.Option("--text", "-f", metavar="FILE", help="UTF-8 text to score; - is standard input.")
    ],
    base: Annotated[
        str | None,
        typer.Option(
            "--base", metavar="FILE", help="A model of the same vocabulary to compare with. It runs with an f16 cache."
        ),
    ] = None,
    chunks: Annotated[
        int | None, typer.Option("--chunks", min=1, metavar="N", help="Score only this many windows.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and KL divergence from a base model.

    Like llama-perplexity, it cuts the text into windows of -c tokens (here 512 by default), and scores the second
    half of each. Each ± is a standard error.

    The base runs first, so the two models need not fit in memory together. Its logits wait in the cache folder, at two
    bytes each: 127 MB for each window of 512 with Bonsai's vocabulary. A base in safetensors is converted to F32.

    Examples:
        ggtool eval small.gguf --text book.txt --base original.gguf
        ggtool eval m.gguf --base m.gguf --text book.txt -c 8192 -ctk q4_0 -ctv q4_0
    """
    from ggtool.hub import sources
    from ggtool.measure.evaluate import evaluate
    from ggtool.resolve.preparation import prepare_files

    # Nothing drafts, and a file that is only being judged gets no copy in kernel order unasked.
    settings = replace(settings, spec_type="none", repack_cache="on" if settings.repack_cache == "on" else "off")
    content = read_typed_file(None if text == "-" else sources.local_path(text), max_characters=-1)
    model = prepare_files(settings).model
    unchanged = replace(settings, model=base, model_type=None, convert_type="F32", head=None)
    base_model = prepare_files(unchanged).model if base else None
    report = evaluate(model, content, settings.engine(), base_model, chunks)
    if as_json:
        return print_json(asdict(report))
    print(f"{report.model} on {report.backend}, -ctk {report.cache_type_k} -ctv {report.cache_type_v}")
    print(f"{'scored':<17}{report.tokens} tokens, in {report.chunks} x {report.window}")
    print(f"{'perplexity':<17}{report.perplexity:.4f} ± {report.perplexity_error:.4f}")
    if against := report.base:
        print(f"{'base perplexity':<17}{against.perplexity:.4f} ({against.model})")
        print(f"{'KL divergence':<17}{against.kl_divergence:.6f} ± {against.kl_divergence_error:.6f}")
        print(f"{'KL at 99%':<17}{against.kl_divergence_p99:.6f}")
        print(f"{'same top token':<17}{against.same_top_token:.2%}")
