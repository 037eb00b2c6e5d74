"""`ggtool bench`."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from ggtool.cli.draft_bench import REPLY_TOKENS, PromptFiles, print_comparison
from ggtool.cli.options import Json, parse_flag, print_json, takes_settings
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES


@takes_settings("Model", "Runtime", "Drafting")
def bench(
    settings: Settings,
    prompt_tokens: Annotated[
        int, typer.Option("--prompt-tokens", "-p", min=1, max=1 << 20, metavar="N", help="Tokens in the timed prefill.")
    ] = 64,
    decode_tokens: Annotated[
        int | None,
        typer.Option(
            "--decode-tokens",
            "-n",
            min=1,
            max=4096,
            metavar="N",
            help=f"Tokens in each repeat. Default: 8, or {REPLY_TOKENS} with --spec.",
        ),
    ] = None,
    depth: Annotated[
        int,
        typer.Option("--depth", "-d", min=0, max=1 << 22, metavar="N", help="Further tokens to read before decoding."),
    ] = 0,
    repeats: Annotated[
        int, typer.Option("--repeats", "-r", min=1, max=100, metavar="N", help="Runs to take the median of.")
    ] = 3,
    profile: Annotated[
        bool, typer.Option("--profile", help="Add each op's or kernel's time, and its rates beside the hardware's.")
    ] = False,
    spec: Annotated[
        bool, typer.Option("--spec", help="Instead, compare drafters and draft lengths on whole replies.")
    ] = False,
    prompt_files: PromptFiles = None,
    temp: Annotated[str | None, typer.Option(metavar="N", help="The temperature for --spec. Default: 0.")] = None,
    as_json: Json = False,
) -> None:
    """Time prompt processing, decoding and drafting.

    --profile compares each op with the memory bandwidth and the int8 speed that it measures on this machine. An op
    whose data stays in a CPU cache can pass 100%. --spec exits 1 if any drafter changes the text.

    Examples:
        ggtool bench model.gguf -p 512 -d 16384
        ggtool bench model.gguf --spec --prompt-file task.txt
    """
    from ggtool.measure import bench as library
    from ggtool.measure.profile import profile_lines
    from ggtool.resolve.preparation import prepare_files

    if spec and (profile or depth):
        raise typer.BadParameter("it does not go with --profile or --depth", param_hint="--spec")
    if spec:
        settings = replace(settings, temp=parse_flag("--temp", TYPES["temp"], temp or "0"))
        return print_comparison(settings, prompt_files, decode_tokens or REPLY_TOKENS, repeats, as_json)
    if prompt_files or temp:
        raise typer.BadParameter("they need --spec", param_hint="--prompt-file and --temp")
    sizes = (prompt_tokens, decode_tokens or 8, depth, repeats)
    report = library.bench(prepare_files(settings).model, settings.engine(), *sizes, with_profile=profile)
    if as_json:
        return print_json(asdict(report))
    costs = {f"verify {rows} rows": ms for rows, ms in report.verify_ms.items() if rows > 1}
    if report.draft_ms is not None:
        costs["draft 1 token"] = report.draft_ms
    print(f"{report.model} on {report.backend}")
    print(f"{f'prefill {report.prefill_tokens}':<15}{report.prefill_tokens_per_second:>9.2f} tok/s")
    print(f"{'decode':<15}{report.decode_tokens_per_second:>9.2f} tok/s")
    for label, ms in costs.items():
        print(f"{label:<15}{ms:>9.1f} ms, {ms / report.verify_ms[1]:.2f} decode steps")
    if report.profile:
        print(*profile_lines(report.profile), sep="\n")
